"""Records, as block_at, parents and the outline show them."""

import json
import random
import re
import subprocess
import sys

import pytest
import yaml
from harness import MODULE, REPO, write_tree

# In a sample, «a» marks the first and the last line of a record, and is taken out of the file.
MARK = re.compile(r"«(\w+)»")
SAMPLES = {
    "tidy.xml": """\
<?xml version="1.0"?>
<list>«a»
  <npc id="1">«b»
    <drops>«c»
      <item id="57"/>«d»«d»
    </drops>«c»
  </npc>«b»
  <npc id="2"«e»
       name="two"/>«e»
</list>«a»
""",
    "lookalikes.xml": """\
<list>
  <npc note="a > b" other='say "/>"'>«a»
    <!-- </npc> and
    <npc> -->
    <![CDATA[
  </npc>
    ]]>
    <?php echo "</npc>" ?>
    <npc>«b»
    </npc>«b»
  </npc
  >«a»
  <x:имя url="http://a/">«c»
  </x:имя>«c»
</list>
""",
    "doctype.xml": """\
<!DOCTYPE list [
  <!ELEMENT list ANY>
  <!ENTITY note "<b>it's">
]>
<list>«a»
  <b>«b»
  </b>«b»
</list>«a»
""",
    "unclosed.xml": """\
<list>
  <npc>«a»
    <br>
    </stray>
  </npc>«a»
  <npc>«b»
  </npc>«b»
</list>
""",
    "declared.config": """\
<?xml version="1.0"?>
<a>«a»
<b>«b»
  </b>«b»
    </a>«a»
""",
    "services.yaml": """\
services:«a»
  web:«b»
    image: nginx

# a comment at the margin
    ports:«c»
    - 80
    - 443«c»
    script: |«d»
      echo {
      end«d»«b»
  jobs:«e»
    - name: one«f»
      run: a«f»
    -«g»
      name: two«g»«e»«a»

other: 1
""",
    "bare_dash.yml": """\
jobs:«a»
-«b»
  name: one«b»
-«c»
  name: two«c»«a»
end: 1
""",
    "shell_words.yaml": """\
range:«a»
  from: 1«a»
end-date:«b»
  year: 2«b»
done.list:«c»
  - x«c»
""",
    "block_scalar.yaml": """\
notes: |«a»
  text
  # a heading, not a comment«a»
next: 1
""",
    "uneven.json": """\
{«a»
  "npcs": [«b»
    {«c»
  "name": "a } ] \\" {",
          "drops": [1,«d»
  2]«d»
        },«c»
    {"name": "b"},«e»«e»
{«f»
"name": "c"
}«f»
    ],«b»
  "end": 1
}«a»
""",
    "cuddled.json": """\
[{
  "id": 1
}, {«a»
  "id": 2
}]«a»
""",
    "guide.md": """\
---
title: x
# a YAML comment
---
# One«a»
## Two«b»
```sh
# no heading
```
#hashtag
### Three«c»
text
«c»«b»
Four«d»
----
    # code«d»«a»
# Five«e»
last«e»
""",
    "shop.py": '''\
class Shop:«a»
    """Text
at the margin ( and def x():
    """

    @property
    def price(«b»
        self,
    ) -> int:
# a comment at the margin
        total = [«c»
1, ")",
        ]«c»
        return 1 + \\
2«b»

    async def close(self): pass«d»«d»«a»


def free():«e»
  if True:«f»
          return {"#": 1}«f»«e»
''',
    "Shop.java": """\
public class Shop {«a»
    /* a } in
a comment */
    @Override
    public int price(int a,«b»
            int b) {
  if (a > b) {«c»
return '}';
      } else {
            log("}"); // }
  }«c»
        return 0;
        }«b»

    void close()«d»
    {
        done();
    }«d»

    void open()«e»
        throws Exception
    {
        done();
    }«e»

    void shut(int a)«f»
        throws Exception {
        done();
    }«f»
}«a»
""",
    "shop.c": """\
#include <stdio.h>

static int price(int a,«a»
\t\t int b)
{
#ifdef X
\tif (a)«b»
\t\tgoto out;«b»
#endif
\tfor (;;) {«c»
        puts("{");
\t}«c»
out:
\treturn 0;
}«a»

struct item {«d»
\tint id;
};«d»

int gnu(void)«e»
  {
    return 1;
  }«e»
""",
    "shop.js": """\
export function price(items) {«a»
  const text = `a }
b`;
  items.forEach((item) => {«b»
use(item, '}');
    });«b»
  return text;
}«a»

const shop = {«c»
  open() {«d»
    return 1;
  },«d»
};«c»
""",
    "regexes.js": """\
function clean(text) {«a»
  return text.replace(/[{(]/g, "").split(/\\(/);
}«a»

function quote(text) {«b»
  if (/["`]/.test(text)) {«c»
    return 1;
  }«c»
}«b»

function last() {«d»
  return 2 / 3;
}«d»
""",
    "lifetimes.rs": """\
fn first<'a>(text: &'a str) -> &'a str {«a»
    text
}«a»

impl<'a> Shop<'a> {«b»
    fn name(&'a self) -> Name<'a> {«c»
        self.name
    }«c»
}«b»
""",
    "run.sh": """\
for f in *; do«a»
  if true; then«b»
    echo
  fi«b»
done«a»
echo
""",
    "page.htm": """\
<table>«a»
  <tr>«b»
    <td>1</td>
  </tr>«b»
</table>«a»
""",
    "server.ini": """\
[rates]«a»
xp = 1
drop = 2«a»

[network]«b»
port = 1«b»
""",
}


def marked_spans(sample):
    lines = {}
    for number, line in enumerate(sample.split("\n"), 1):
        for name in MARK.findall(line):
            lines.setdefault(name, []).append(number)
    return sorted(map(tuple, lines.values()))


def block(client, name, line):
    status = client.call("read_file", path=f"data/{name}", block_at=line).status
    return tuple(map(int, re.search(r"lines (\d+)-(\d+)", status).groups()))


@pytest.fixture
def samples(project):
    return project({name: MARK.sub("", sample) for name, sample in SAMPLES.items()})


@pytest.mark.parametrize("name", SAMPLES)
def test_block_at_gives_the_record_that_opens_on_the_line(samples, name):
    lines = ["", *MARK.sub("", SAMPLES[name]).split("\n")]
    spans = marked_spans(SAMPLES[name])
    assert spans
    for first, last in spans:
        is_decorated = lines[first - 1].strip().startswith("@")
        assert block(samples, name, first) == (first - is_decorated, last)


@pytest.mark.parametrize("name", SAMPLES)
def test_the_outline_agrees_with_block_at(samples, name):
    rows = samples.call("describe_file", path=f"data/{name}", depth=9).lines
    outline = {tuple(map(int, row.split("\t")[0].split("-"))) for row in rows}
    assert outline >= set(marked_spans(SAMPLES[name]))


@pytest.mark.parametrize(
    ("name", "line", "wanted"),
    [
        ("tidy.xml", 6, (4, 6)),
        ("tidy.xml", 9, (8, 9)),
        ("lookalikes.xml", 6, (2, 12)),
        ("services.yaml", 3, (2, 11)),
        ("services.yaml", 4, (2, 11)),
        ("services.yaml", 7, (6, 8)),
        ("uneven.json", 4, (3, 7)),
        ("guide.md", 8, (6, 13)),
        ("shop.py", 3, (2, 4)),
        ("shop.c", 15, (3, 15)),
        ("server.ini", 3, (1, 3)),
    ],
)
def test_block_at_inside_a_record_gives_the_smallest_one_around(samples, name, line, wanted):
    assert block(samples, name, line) == wanted


def test_block_at_sends_the_text_of_the_record(samples):
    result = samples.call("read_file", path="data/tidy.xml", block_at=4, line_numbers=True)
    assert result.lines == ["4:    <drops>", '5:      <item id="57"/>', "6:    </drops>"]


def test_a_line_in_no_record_comes_alone_and_says_so(samples):
    result = samples.call("read_file", path="data/tidy.xml", block_at=1)
    assert "in no record" in result.status
    assert result.lines == ['<?xml version="1.0"?>']


@pytest.mark.parametrize(
    ("name", "query", "wanted"),
    [
        ("tidy.xml", 'id="57"', "2- 3- 4- 5:"),
        ("services.yaml", "443", "1- 2- 6- 8:"),
        ("services.yaml", "name:", "1- 12- 13: 15- 16:"),
        ("uneven.json", '"c"', "1- 2- 9- 10:"),
        ("guide.md", "text", "5- 6- 11- 12:"),
        ("shop.py", '1, ")"', "1- 7- 11- 12:"),
        ("Shop.java", "return '", "1- 5- 7- 8:"),
        ("shop.c", "puts", "3- 10- 11:"),
        ("shop.js", "use(", "1- 4- 5:"),
        ("tidy.xml", "<npc", "2- 3: 8:"),
        ("tidy.xml", "drops>", "2- 3- 4: 6:"),
    ],
)
def test_parents_shows_each_enclosing_line_once(samples, name, query, wanted):
    rows = samples.call("search_text", query=query, path=f"data/{name}", parents=True).lines[1:]
    found = [re.match(r"(\d+)([-:])(.*)", row) for row in rows]
    assert " ".join(row[1] + row[2] for row in found) == wanted
    lines = MARK.sub("", SAMPLES[name]).split("\n")
    assert all(row[3] == lines[int(row[1]) - 1] for row in found)


def generated_xml(rng, depth=0):
    """Marked lines of one element, each with indentation of its own."""
    name, mark = rng.choice(["npc", "set", "a:b"]), f"«m{rng.getrandbits(48)}»"
    if depth == 4 or (depth and rng.random() < 0.3):
        lines = [f'<{name} v="/>"/>{mark}{mark}']
    else:
        children = [generated_xml(rng, depth + 1) for _ in range(rng.randint(1, 3))]
        children.insert(1, rng.choice([[], [""], [f"<!-- </{name}> -->"], ["text > more"]]))
        lines = [f"<{name}>{mark}", *(line for c in children for line in c), f"</{name}>{mark}"]
    return [rng.choice(["", " ", "\t", "    "]) + line.lstrip() for line in lines]


@pytest.mark.parametrize("seed", range(10))
def test_an_xml_record_ends_at_its_closing_tag_however_it_is_indented(project, seed):
    rng = random.Random(seed)
    sample = "\n".join(generated_xml(rng))
    client = project({"a.xml": MARK.sub("", sample).replace("\n", rng.choice(["\n", "\r\n"]))})
    wanted = marked_spans(sample)
    assert [block(client, "a.xml", first) for first, _ in wanted] == wanted


def generated_value(rng, depth=0):
    if depth == 4 or (depth and rng.random() < 0.3):
        return rng.choice([1, "a]", "{b", 'c"', None])
    values = [generated_value(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    return values if rng.random() < 0.4 else {f"k{n}": value for n, value in enumerate(values)}


def nodes_under(node):
    """(key or None, value) for every collection below a composed YAML node."""
    for member in node.value:
        key, value = member if isinstance(member, tuple) else (None, member)
        if isinstance(value, yaml.CollectionNode):
            yield key, value
            yield from nodes_under(value)


@pytest.mark.parametrize("seed", range(10))
def test_a_json_record_ends_at_its_bracket_however_it_is_indented(project, seed):
    rng = random.Random(seed)
    lines = json.dumps([generated_value(rng) for _ in range(3)], indent=0).split("\n")
    text = "\n".join(" " * rng.randrange(6) + line for line in lines)
    client = project({"a.json": text})
    wanted = [
        (n.start_mark.line + 1, n.end_mark.line + 1) for _, n in nodes_under(yaml.compose(text))
    ]
    assert [block(client, "a.json", first) for first, _ in wanted] == wanted


@pytest.mark.parametrize("seed", range(10))
def test_a_yaml_key_spans_the_value_that_pyyaml_finds(project, seed):
    rng = random.Random(seed)
    text = yaml.safe_dump({f"top{n}": generated_value(rng) for n in range(3)}, indent=2 + seed % 3)
    client, lines = project({"a.yaml": text}), text.split("\n")
    for key, value in nodes_under(yaml.compose(text)):
        if key and not lines[key.start_mark.line].lstrip().startswith("-"):
            first = key.start_mark.line + 1
            assert block(client, "a.yaml", first) == (first, value.end_mark.line), text


@pytest.mark.parametrize(
    ("name", "piece"),
    [("a.xml", "<a>\n"), ("a.xml", '<a "'), ("a.py", "(\n"), ("a.js", "/* `\n"), ("a.md", "> ")],
)
def test_what_never_closes_still_has_an_outline(project, name, piece):
    result = project({name: piece * 5000}).call("describe_file", path=f"data/{name}")
    assert not result.is_error and "to depth 2" in result.status


def run_check(folder):
    command = [sys.executable, REPO / "scripts" / "check_records.py", folder]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_records_agree_with_expat_and_ast(tmp_path):
    names = [name for name in SAMPLES if name.endswith((".xml", ".py"))]
    files = {name: MARK.sub("", SAMPLES[name]) for name in names}
    done = run_check(write_tree(tmp_path, {**files, "module.py": MODULE.read_bytes()}))
    assert done.returncode == 0 and done.stdout.count("(100.000%)") == 2, done.stdout


def test_the_comparison_fails_on_a_difference(tmp_path):
    done = run_check(write_tree(tmp_path, {"a.xml": "<list><a/>\n</list>"}))
    assert done.returncode == 1 and "ends late: 1" in done.stdout
