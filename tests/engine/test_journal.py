from codetok.engine.journal import Journal


def test_truncated_or_corrupt_journal_replays_valid_prefix_and_accepts_appends(tmp_path):
    path, records, end_offsets = tmp_path / "journal", ["a", "bb" * 20, "ccc"], []
    journal = Journal(path, str)
    for record in records:
        journal.append(record)
        end_offsets.append(path.stat().st_size)
    content = path.read_bytes()
    for offset in range(len(content)):
        for corrupt_content in (
            content[:offset],
            content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :],
        ):
            path.write_bytes(corrupt_content)
            expected = records[: sum(end <= offset for end in end_offsets)]
            journal = Journal(path, str)
            assert list(journal.replay()) == expected
            journal.append("new")
            assert list(Journal(path, str).replay()) == [*expected, "new"]
