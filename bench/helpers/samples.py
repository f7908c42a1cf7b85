"""Made-up files that several parts read."""

from __future__ import annotations

import os
import random
import time
from pathlib import Path

FILE_BYTES = 30_000_000
PLAYER_COLUMNS = "id int, name text, score real, note text, seen timestamp"
AGENT = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/131.0.0.0"


def access_lines(hour: int, count: int) -> str:
    """In nginx's combined format."""
    rng = random.Random(hour)
    day = time.strftime("%d/%b/%Y:%H", time.gmtime(1_790_000_000 + 3600 * hour))
    return "".join(
        f"10.{rng.randrange(256)}.{rng.randrange(256)}.7 - - "
        f"[{day}:{60 * n // count:02}:{n % 60:02} +0300] "
        f'"{rng.choice(("GET", "GET", "POST"))} /items/{rng.randrange(10**5)}?page={n % 9} '
        f'HTTP/1.1" {rng.choice((200, 200, 200, 404, 500))} {rng.randrange(10**5)} '
        f'"https://shop.example/list" "{AGENT}"\n'
        for n in range(count)
    )


def write_access_log(path: Path, size: int, first_hour: int = 0) -> None:
    with path.open("w") as file:
        hour = first_hour
        while file.tell() < size:
            file.write(access_lines(hour, 10_000))
            hour += 1


def make_old(root: Path) -> None:
    """The server compares the text of a file that was written a moment ago."""
    for path in root.rglob("*"):
        os.utime(path, (time.time() - 60, time.time() - 60))


def write_sales(path: Path, seed: int, size: int = FILE_BYTES) -> None:
    rng = random.Random(seed)
    with path.open("w") as file:
        file.write("id,day,city,amount,price,note\n")
        number = 0
        while file.tell() < size:
            for _ in range(1000):
                number += 1
                day = f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
                sale = f"city{rng.randrange(50)},{rng.randrange(1000)},{rng.random() * 100:.2f}"
                file.write(f'{number},{day},{sale},"order {rng.getrandbits(64):x}, paid"\n')


def player_row(rng: random.Random) -> str:
    """The values of an INSERT into a table of PLAYER_COLUMNS."""
    name = f"Игрок {rng.getrandbits(32):x}"
    return f"({rng.randrange(10**6)},'{name}',{rng.random() * 99:.2f},NULL,'2026-01-02 03:04:05')"
