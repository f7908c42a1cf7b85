"""The Chinese quick start works as it is copied, on a small blog of each engine."""

import json
import re
import shlex

import pytest
import yaml
from harness import REPO, Stdio, request, run_cli, run_command, write_tree

import filemanager_mcp as fm

PAGE = (REPO / "docs" / "quickstart.zh.md").read_text(encoding="utf-8")
CONFIGS = dict(re.findall(r"(?s)### (\w+)\n\n```yaml\n(.*?)```", PAGE))
# The line above a query names its engines.
QUERIES = re.findall(r'(?s)([^\n]+)\n\n```json\n(\{"tables".*?)```', PAGE)
COMMANDS = re.findall(r"`python3 filemanager_mcp.py ([^`\n]+)`", PAGE)


def post(keys, image):
    return f"---\ntitle: 一篇文章\n{keys}---\n{'字' * 300}\n\n![图](/images/{image})\n"


OLD = post("date: 2024-01-02 10:00:00\ntags: [Linux]\n", "a.png")
NEW = post("date: 2025-03-04 10:00:00\ntags: [Linux, 随笔]\n", "gone.png")
BLOGS = {
    "Hexo": {
        "source/_posts/旧文.md": OLD,
        "source/_posts/new.md": NEW,
        "source/about/index.md": OLD,
        "source/images/a.png": "",
        "scaffolds/post.md": "---\ntitle: {{ title }}\n---\n",
    },
    "Hugo": {
        "content/posts/旧文/index.md": OLD,
        "content/posts/new.md": NEW,
        "content/posts/_index.md": "---\ntitle: 文章\n---\n",
        "static/images/a.png": "",
        "themes/plain/exampleSite/content/a.md": OLD,
    },
    "Jekyll": {
        "_posts/2024-01-02-旧文.md": post("", "a.png"),
        "_posts/notes/2025-03-04-new.markdown": post("", "gone.png"),
        "images/a.png": "",
        "vendor/bundle/jekyll/_posts/2000-01-01-welcome.md": OLD,
    },
}
YEARS = ["year\tposts", "2025\t1", "2024\t1"]
TAGS = ["tag\tposts", "Linux\t2", "随笔\t1"]


@pytest.fixture(params=BLOGS)
def engine(request, tmp_path):
    """The engine's name. Its config is in tmp_path, with the path of its blog put in."""
    blog = write_tree(tmp_path / "我的 blog", {**BLOGS[request.param], "README.md": "# Blog\n"})
    config = CONFIGS[request.param].replace("/path/to/blog", str(blog))
    write_tree(tmp_path, {"projects.yaml": config})
    return request.param


def run_step(flag, folder):
    [line] = [line for line in COMMANDS if flag in line]
    return run_cli(*shlex.split(line), cwd=folder)


def test_the_check_finds_the_posts_and_the_one_missing_image(engine, tmp_path):
    done = run_step("--summary", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "2 篇通过" in done.stdout
    assert re.findall(r"(?m)(new)?\.\w+\t(.*)$", done.stdout) == [("new", "note link")]


def test_the_printed_entry_serves_the_posts(engine, tmp_path):
    [entry] = json.loads(run_step("--print-config", tmp_path).stdout)["mcpServers"].values()
    call = json.dumps(request("tools/call", {"name": "list_articles", "arguments": {}}))
    done = run_command([entry["command"], *entry["args"]], REPO, None, call + "\n")
    assert json.loads(done.stdout)["result"]["content"][0]["text"].count("\t一篇文章") == 2


@pytest.mark.skipif(not fm.can_query(), reason="this Python offers no query")
def test_the_queries_count_only_the_posts(engine, tmp_path):
    queries = [json.loads(text) for heading, text in QUERIES if engine in heading]
    with Stdio(tmp_path) as server:
        answers = [server.call("query", **arguments).lines for arguments in queries]
    assert answers == ([YEARS] if engine == "Jekyll" else [TAGS, YEARS])


def test_the_entry_that_needs_no_config(tmp_path):
    text = re.search(r'(?s)```json\n(\{\s*"mcpServers".*?)```', PAGE)[1]
    blog = write_tree(tmp_path / "blog", BLOGS["Hexo"])
    [entry] = json.loads(text.replace("/path/to/blog", blog.as_posix()))["mcpServers"].values()
    assert entry["args"][1:] == ["--stdio"]
    with Stdio(tmp_path, env=entry["env"]) as server:
        report = server.call("check_article", name="new.md").text
    assert f"应有一行“{entry['env']['ARTICLES_FOOTER']}”" in report


@pytest.mark.parametrize("name", BLOGS)
def test_a_windows_path_may_be_pasted_into_a_config(name):
    path = r"D:\new\Users\博客, 2025"
    [project] = yaml.safe_load(CONFIGS[name].replace("/path/to/blog", path))["projects"]
    [root] = project["paths"]
    assert (root if isinstance(root, str) else root["path"]).startswith(path)


def test_no_command_needs_a_unix_shell():
    lines = re.findall(r"[^`\n]*python3 [^`\n]*", PAGE)
    assert len(lines) > 5
    for line in lines:
        assert re.fullmatch(r"(\$ )?python3 [^'$|]*", line)
