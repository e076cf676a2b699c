from html.parser import HTMLParser

from captures import made_up, raised


class Page(HTMLParser):
    def __init__(self, project):
        super().__init__()
        self.tags, self.rows, self.text = [], [], ""
        assert project.cli("triage", "run", "--html", "page.html").returncode == 0
        self.feed((project.folder / "page.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes).get("class")))
        self.rows += [[]] * (tag == "tr")

    def handle_data(self, data):
        self.text += data
        if self.rows:
            self.rows[-1].append(data)


def test_64_ranks_are_folded_and_the_difference_is_marked(project):
    def calls_of(rank):
        tp = ",".join(str(rank // 8 * 8 + each) for each in range(8))
        return f"all_reduce@tp={tp} " * 9 + ("all_gather:9" if rank == 37 else "all_gather:8")

    made_up(project.folder / "run", list(map(calls_of, range(64))))
    page = Page(project)
    assert [row[0] for row in page.rows] == ["Ranks", "rank 37", "ranks 0-36, 38-63"]
    assert page.tags.count(("td", "differs")) == 2 and ("tr", "blamed") in page.tags
    assert "float32[9]" in page.rows[1] and "all_reduce #9" in page.rows[1]


def test_the_jobs_text_stays_text(project):
    markup = "</title></pre><img/src=x><script>alert(1)</script>"
    ending = raised(f"ValueError: {markup}", where=f"{markup}.py:1")
    made_up(project.folder / "run", [f"barrier@{markup.replace('=', '')}"] * 2, notes={0: ending})
    page = Page(project)
    assert page.text.count(markup) >= 3
    assert not {"img", "script", "link"} & {tag for tag, _ in page.tags}


def test_a_log_has_no_page(project):
    result = project.cli("triage", "--html", "page.html", stdin=b"CUDA error: invalid argument")
    assert result.returncode == 2 and "draws a capture" in result.stderr


def test_a_token_in_the_error_is_not_on_the_page(project):
    ending = raised("ValueError: Invalid token hf_AbCdEfGh1234 at step 3")
    made_up(project.folder / "run", ["barrier"] * 2, notes={0: ending})
    assert "Invalid token <hidden> at step 3" in Page(project).text
