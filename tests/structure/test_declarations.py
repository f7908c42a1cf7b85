"""block_at gives a declaration whole: its decorators, all of its head, and its body."""

import pytest


def read(client, name, **arguments):
    return client.call("read_file", path=f"data/{name}", **arguments)


# ---- Decorators ----------------------------------------------------------------------

GUARDED = {
    "a.py": 'import a\n@app.route(\n    "/x",\n)\n# why\n@requires_admin\ndef f():\n    go()\n',
    "A.java": 'class A {\n  @Secured({\n    "X"\n  })\n  @Get\n  void f() {\n    go();\n  }\n}\n',
    "a.ts": "class A {\n  @UseGuards(Admin)\n  f() {\n    go();\n  }\n}\n",
    "a.cs": "class A {\n  [Authorize]\n  void F()\n  {\n    go();\n  }\n}\n",
    "a.rs": "use a;\n#[guard]\nfn f() {\n    go();\n}\n",
    "a.php": "<?php\n#[IsGranted('ADMIN')]\nfunction f() {\n    go();\n}\n",
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_function_comes_with_its_decorators(project, name):
    client = project({name: GUARDED[name]})
    lines = GUARDED[name].splitlines()
    wanted = lines[1:-1] if lines[0].startswith("class") else lines[1:]
    for number, line in enumerate(wanted, 2):
        if "why" not in line:
            assert read(client, name, block_at=number).lines == wanted, line
    parents = client.call("search_text", query="go()", parents=True).text
    assert "f(" in parents.lower()


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("A.java", "@Secured\nvoid f(int a)\n    throws X {"),
        ("A.java", "@Secured\nvoid f(int a)\nthrows X\n{"),
        ("A.java", "@Secured\nvoid f(int a) throws X,\n    Y,\n    Z {"),
        ("A.java", "@Secured void f(int a)\n    throws X {"),
        ("A.java", "@Secured\npublic <T> List<T>\n    f(int a) {"),
        ("A.java", "@Secured\n/**\n * Gives {x};\n */\nvoid f() {"),
        ("A.java", "@Secured\n/* package */ void f() {"),
        ("A.java", "@Secured // admins, owners,\nvoid f() {"),
        ("a.rs", "#[guard]\nfn f<T>(a: T)\nwhere\n    T: X,\n{"),
        ("a.ts", "@Secured\nclass B\n  implements X<T>,\n    Y {"),
    ],
)
def test_a_head_of_several_lines_keeps_its_decorators(project, name, head):
    function = f"{head}\n    go();\n}}".split("\n")
    after = ["void g() {", "    stop();", "}"]
    client = project({name: "\n".join(["class A {", *function, *after, "}"])})
    assert read(client, name, block_at=len(function)).lines == function
    assert read(client, name, block_at=len(function) + 3).lines == after


def test_a_comment_after_a_decorator_changes_nothing(project):
    text = "@guard  # see {x}\ndef f():\n    go()\n"
    assert read(project({"a.py": text}), "a.py", block_at=3).lines == text.splitlines()


def test_an_annotated_parameter_decorates_nothing_else(project):
    head = "class A {\n  void f(\n    @A int a,\n    @B int b) {\n"
    text = head + "    if (a) {\n      go();\n    }\n  }\n}\n"
    assert read(project({"A.java": text}), "A.java", block_at=6).lines[0] == "    if (a) {"


@pytest.mark.parametrize("name", ["my.ini.bak", "my.ini~", "my.cnf.1"])
def test_a_copy_has_the_records_of_its_original(project, name):
    client = project({name: "[a]\nx=1\n[b]\ny=2\nz=3\n"})
    assert read(client, name, block_at=4).lines == ["[b]", "y=2", "z=3"]


# ---- Heads, fields and strings -------------------------------------------------------

NEIGHBOUR = ["function g() {", "  stop();", "}"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.ts", "function f<\n  T,\n>(x) {\n  go();\n}"),
        ("a.ts", "export function f<\n  T extends { a: 1 },\n>(\n  x: T,\n): T {\n  go();\n}"),
        ("a.ts", "class A<\n  T,\n> extends B<T> {\n  a = 1;\n}"),
        ("a.ts", "interface A<\n  T,\n> {\n  a: T;\n}"),
        ("a.ts", "type A<\n  T,\n> = {\n  a: T;\n};"),
        ("a.ts", "type A<T> = T extends { a: 1 }\n  ? { b: 1 }\n  : never;"),
        ("a.ts", "type A =\n  | { a: 1 }\n  | { b: 1 };"),
        ("a.tsx", "function f(): Promise<\n  T\n> {\n  go();\n}"),
        ("a.rs", "fn f<\n    T,\n>(x: T) {\n    go();\n}"),
        ("a.rs", "impl<T> A for B<\n    T,\n> {\n    fn f() {}\n}"),
        ("a.rs", "fn f<'a>(x: &'a str, y: &'a u8) {\n    go('{', '\"', '\\'');\n}"),
        ("a.rs", 'fn f() {\n    r#"\n} "\n"#\n}'),
        ("a.rs", 'fn f() {\n    r"\n} it\'s \\"\n}'),
        ("a.rs", 'const A: &str = "\\\none }\ntwo \\" (\n";'),
        ("a.kt", "fun <\n    T,\n> f(x: T) {\n    go()\n}"),
        ("a.kt", "class A<\n    T,\n>(val a: T) {\n    val b = 1\n}"),
        ("a.kt", 'fun f() {\n    go("""\n} "\n""")\n}'),
    ],
)
def test_a_declaration_is_whole(project, name, text):
    lines = text.split("\n")
    client = project({name: "\n".join([*lines, *NEIGHBOUR])})
    assert read(client, name, block_at=1).lines == lines
    assert read(client, name, block_at=len(lines) + 2).lines == NEIGHBOUR


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("a.kt", "@Inject lateinit var a: A"),
        ("a.kt", '@Named("a") val a = 1'),
        ("a.kt", "@Inject\n  lateinit var a: A"),
        ("a.kt", "@Query(ALL) abstract fun all(): List<A>"),
        ("a.ts", "@Input() a: string"),
        ("a.ts", "@Column({ size: 1 }) a = 1"),
    ],
)
def test_an_annotated_field_stays_out_of_the_next_function(project, name, field):
    function = ["  @Guard(level = 1)", "  fun f() {", "    go()", "  }"]
    lines = ["class A {", *f"  {field}".split("\n"), *function, "}"]
    client = project({name: "\n".join(lines)})
    assert read(client, name, block_at=len(lines) - 2).lines == function
