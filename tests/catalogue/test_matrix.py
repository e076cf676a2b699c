import json
import re

MARKUP = "</td><script>alert(1)</script>"


def test_verdicts_are_in_words_and_text_stays_text(project):
    for folder, url in (("one", "javascript:alert(1)"), ("<b>", 'https://a.example/"><img>')):
        marks = f"@pytest.mark.versions(widgets='>1')\n@pytest.mark.repro({url!r}, expect='hang')"
        project.write(f"{MARKUP!r}\n{marks}\ndef test_it(): pass", f"repros/{folder}/test_1.py", "")
    test = {
        "id": "a::b",
        "outcome": "xfailed",
        "url": "javascript:alert(1)",
        "verdict": "reproduced",
    }
    record = {
        "date": '"><img>',
        "partial": False,
        "versions": {"torch": "2.13.0", "widgets": "1.5", "other": "7"},
        "inventory": {"gpus": [{"index": 0, "uuid": "GPU-0", "name": MARKUP}]},
        "tests": [test],
    }
    project.write(json.dumps(record), "repros/records/run.json")
    assert project.cli("list", "--html", "page.html").returncode == 0
    page = (project.folder / "page.html").read_text()
    assert not re.search("<script|<img|<b><|href=.javascript", page)
    assert ">reproduced<small>widgets 1.5</small></div>" in page and "never run" in page
    assert page.count("&lt;/td&gt;&lt;script&gt;") == 3 and page.count(":checked)") == 4
    assert "reproduced (widgets 1.5, torch 2.13.0" in project.cli("list").stdout
