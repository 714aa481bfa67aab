"""Ranks know how much room they have beside their tags, also after the window is resized."""


def test_every_rank_has_the_width_beside_its_tag_and_follows_a_resize(sandbox):
    source = """
        import rich, time
        rich.get_console().rule(characters="=")
        while os.get_terminal_size() != (26, 20):
            time.sleep(0.01)
        rich.get_console().rule(characters="~")
    """
    terminal = sandbox.terminal("launch", "-n", 2, sandbox.script(source), columns=40)
    terminal.expect("=" * 36, 2).child.setwinsize(20, 30)
    expected = [f"[{rank}] {rule}" for rank in (0, 1) for rule in ("=" * 36, "~" * 26)]
    assert sorted(terminal.finish(0).text.splitlines()) == expected
