import pytest

from tierline.config.tierline_toml import BudgetTable, PolicyTable, ProjectConfig, read_config

CLEAN = '''model = "local"
instructions = """
Be brief.
Be kind."""
[policy]
deny = ["order"]
[budget]
seconds = 30
'''


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "# Ours\n\n" + CLEAN.replace("[budget]", "\n\n[budget]  # Limits").rstrip(),
        CLEAN.replace("model", "Model").replace("[policy]", "[POLICY]").replace("deny", "Deny"),
    ],
    ids=["clean", "BOM", "CRLF", "comments", "letter case"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "t.toml").write_bytes(text.encode())
    assert read_config(tmp_path / "t.toml") == ProjectConfig(
        "local", instructions="Be brief.\nBe kind.", policy=PolicyTable(deny=("order",)), budget=BudgetTable(seconds=30)
    )


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"[policy]\ndenny = []", r"no setting 'denny' under \[policy\]. Did you mean deny\?"),
        (b'[budget]\nmodel = "local"', "Move it above the first"),
        (b"[mcp_servers.stock]", r"Did you mean mcp\?"),
        (b'[mcp]\nurl = "a"', r"a table of its own, as in \[mcp.NAME\]"),
        (b"[mcp.stock]\nenabeld = false", r"under \[mcp.stock\]. Did you mean enabled\?"),
        (b'[mcp.stock]\nurl = "a"\ncommand = "b"', r"\[mcp.stock\] is wrong: .*not both"),
        (b"[web]\nallow_privat = true", "Did you mean allow_private"),
        (b'[knowledge]\npath = ""', "Name the folder of documents"),
        (b"[knowledge]", "missing required field `path`"),
        (b'model = "a"\nMODEL = "b"', "model is set twice"),
        (b'[policy]\ndeny = "order"', "Expected `array`, got `str` - at `policy.deny`"),
        (b"[budget]\nsteps = 0", "steps must be a whole number above 0"),
        (b"[budget]\nusd = 0", "usd must be a number above 0"),
        (b'mode = "yolo"', "mode cannot be 'yolo'. Choose from: plan, ask"),
        (b'strategy = "guess"', "Choose from: react"),
        (b"\nmodel = local", "not valid TOML.*line 2"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"tools = " + b"[" * 5000, "nested too deeply"),
        (b"#" * (1 << 21), "larger than 1 MiB"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_mistake_is_named_with_its_file(tmp_path, content, complaint):
    (tmp_path / "t.toml").write_bytes(content)
    with pytest.raises(ValueError, match=rf"t\.toml: .*{complaint}"):
        read_config(tmp_path / "t.toml")
