"""End-to-end tests of the explorer page in Chromium."""

import shutil
from urllib.parse import urlencode

import pyarrow.parquet as pq
import pytest

from tests.commands import FROZEN, SMOKE, run_tome, write_jsonl
from tests.jobs.explore import xss_document
from tests.jobs.explore.http_client import call_api, post_question, run_server
from tome import Memory
from tome.api.serving import CurvesServer, Server

playwright = pytest.importorskip("playwright.sync_api", reason="the browser tests need the playwright package")
expect = playwright.expect
expect.set_options(timeout=60_000)  # the first question waits for the compiler

CHROMIUM = shutil.which("chromium")
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--no-first-run", *OFFLINE])


@pytest.fixture
def page(browser, server):
    """Fails the test on a script error, a dialog, or a request to another origin."""
    page, violations = browser.new_page(base_url=server.url), []
    page.on("pageerror", lambda error: violations.append(error))
    page.on("dialog", lambda dialog: violations.append(dialog))
    page.on("request", lambda request: request.url.startswith(server.url) or violations.append(request.url))
    yield page
    page.close()
    assert not violations


def expect_rows(page, lookup):
    expect(page.locator("#retrievals .source")).to_contain_text([f"row {row['row']}" for row in lookup["rows"]])
    expect(page.locator("#retrievals mark")).to_have_text([r["text"][r["start"] : r["end"]] for r in lookup["rows"]])
    assert page.locator("#retrievals .weight").first.inner_text() == f"{lookup['rows'][0]['weight']:.1%}"


def test_ask_view_supports_keyboard_navigation(page, server, question):
    inspection = call_api(server, "inspect", q=question)
    page.goto("/")
    expect(page.locator(".examples a").first).to_have_text(question)
    page.keyboard.type(f"{question}\n")
    expect(page.locator("#answers h3 a")).to_have_text([answer["entity"] for answer in inspection["reply"]["answers"]])
    expect_rows(page, inspection["mentions"][0]["layers"][0])

    page.get_by_role("link", name="Final retrieval").press("Enter")
    expect_rows(page, inspection["final"])
    expect(page.get_by_role("link", name="Final retrieval")).to_be_focused()

    page.locator(".question").get_by_text(inspection["mentions"][1]["entity"]).press("Enter")
    page.reload()
    expect_rows(page, inspection["mentions"][1]["layers"][0])
    page.get_by_role("link", name="More rows").press("Enter")
    expect(page.locator("#retrievals mark")).to_have_count(inspection["mentions"][1]["layers"][0]["retrieved"])
    page.keyboard.press("/")
    expect(page.get_by_role("textbox")).to_be_focused()
    expect(page.get_by_role("textbox")).to_have_value(question)


def test_page_escapes_markup_in_corpus_text(page):
    page.goto("/#entities?search=evil")
    page.get_by_role("link", name=xss_document.ENTITY).click()
    expect(page.locator("h1")).to_have_text(xss_document.ENTITY)
    passage = page.locator(".passage").last
    assert passage.text_content().endswith(xss_document.DOCUMENT["text"])
    assert passage.locator("*").all_text_contents() == [xss_document.MENTION]
    assert page.locator("cite").last.text_content() == xss_document.TITLE


def test_long_passage_is_truncated_until_expanded(page, server):
    reply, side = call_api(server, "rows", name=xss_document.ENTITY), "🙂" * 200
    reply["rows"][0] |= {"text": f"{side}mention{side}", "start": 200, "end": 207}
    page.route("**/api/rows?*", lambda route: route.fulfill(json=reply))
    page.goto("/#entity")
    expect(page.locator(".passage")).to_have_text(f"…{side[:130]}mention{side[:130]}…")
    page.get_by_role("button", name="Show the whole passage").last.click()
    expect(page.locator(".passage")).to_have_text(f"{side}mention{side}")
    expect(page.locator("mark")).to_have_text("mention")


def test_ask_view_escapes_query_and_positions_answer_slot(page, server):
    name = call_api(server, "entities")["entities"][1]["name"]
    page.goto("/#ask?" + urlencode({"q": f"🙂🙂 <hr> ___ 🙂 {name}."}))
    expect(page.locator(".question")).to_have_text(f"🙂🙂 <hr> answer 🙂 {name}.")
    assert page.locator(".question *").all_text_contents() == ["answer", name]


def test_content_security_policy_blocks_inner_html(page):
    page.goto("/")
    with pytest.raises(playwright.Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<hr>'")


def test_entities_view_searches_and_paginates(page):
    page.goto("/#entities")
    page.keyboard.type("comm\n")
    expect(page.locator("h2")).to_have_text("1 entity")
    page.get_by_role("link", name="Common").click()
    expect(page.locator(".passage")).to_have_count(25)
    page.get_by_role("link", name="Next").last.click()
    expect(page.locator(".passage")).to_have_text([f"Common {n}" for n in range(25, 30)])
    page.go_back()
    expect(page.locator(".pager").first).to_contain_text("Page 1 of 2")


def test_curves_view_shows_both_splits_and_hovered_values(page):
    page.goto("/#curves")
    loss = page.locator("figure").first
    expect(loss.locator("figcaption strong")).to_have_text("loss")
    expect(loss.locator(".legend li")).to_contain_text(["train", "validation"])
    expect(loss.locator(".step")).to_have_text("step 4")
    expect(loss.locator("[data-split=train] circle")).to_have_count(2)
    loss.locator("[data-split=train] circle").first.hover()
    expect(loss.locator(".step")).to_have_text("step 2")
    page.get_by_role("link", name="phase1").click()
    expect(page.get_by_text("coreference loss")).to_be_visible()


@pytest.fixture
def curves_page(browser, tmp_path):
    """A touch screen with the curves of `tmp_path / "sweep"`. Its run `lr=1` validates at steps 20 and 40 of 50."""
    lines = [{"step": step, "split": "train", "loss": 100 - step} for step in range(10, 60, 10)]
    lines += [{"step": step, "split": "validation", "loss": step / 10} for step in (20, 40)]
    (tmp_path / "sweep/lr=1").mkdir(parents=True)
    write_jsonl(tmp_path / "sweep/lr=1/metrics.jsonl", lines)
    with (
        run_server([tmp_path / "sweep"], create_server=CurvesServer) as server,
        browser.new_page(base_url=server.url, has_touch=True) as page,
    ):
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto("/")
        yield page
    assert not errors


def test_legend_follows_keyboard_and_names_step_of_each_value(curves_page):
    plot = curves_page.get_by_role("slider")
    expect(curves_page.get_by_role("link", name="Entities")).to_be_hidden()
    expect(plot).to_be_visible()
    curves_page.locator(".brand").press("Tab")
    expect(plot).to_be_focused()
    for key, step, expected in [
        ("Home", 10, ["train 90", "validation not logged yet"]),
        ("ArrowRight", 20, ["train 80", "validation 2"]),
        ("ArrowRight", 30, ["train 70", "validation 2 (at step 20)"]),
        ("PageUp", 50, ["train 50", "validation 4 (at step 40)"]),
        ("ArrowLeft", 40, ["train 60", "validation 4"]),
    ]:
        curves_page.keyboard.press(key)
        expect(curves_page.locator(".legend li")).to_have_text(expected)
        expect(plot).to_have_attribute("aria-valuetext", "; ".join([f"step {step}", *expected]))


def test_legend_retains_touched_step(curves_page):
    curves_page.locator("[data-split=train] circle").nth(1).tap()
    expect(curves_page.locator(".legend li")).to_have_text(["train 80", "validation 2"])


def test_curves_view_overlays_runs_and_skips_invalid_lines(curves_page, tmp_path):
    (run := tmp_path / "sweep/<b>").mkdir()
    write_jsonl(run / "metrics.jsonl", ["?", *({"step": n, "split": "train", "loss": 7} for n in range(1, 600))])
    curves_page.reload()
    expect(curves_page.locator(".warning")).to_have_text("Skipped 1 invalid line of <b>/metrics.jsonl: 1")
    curves_page.get_by_role("slider").press("Home")
    expect(curves_page.locator(".legend li").first).to_have_text("<b> train 7 (mean of steps 1–2)")
    colors = curves_page.locator("svg path").evaluate_all("paths => paths.map(path => getComputedStyle(path).stroke)")
    assert colors[0] != colors[1] == colors[2]

    curves_page.get_by_label("<b>").uncheck()
    curves_page.reload()
    expect(curves_page.locator(".legend li")).to_have_text(["lr=1 train 50", "lr=1 validation 4 (at step 40)"])


@pytest.mark.slow
def test_invalid_metrics_line_hides_no_stage(browser, smoke_run, tmp_path):
    run = shutil.copytree(smoke_run, tmp_path / "copy")
    (run / "phase2/metrics.jsonl").write_bytes(b"\0\0\n" + (run / "phase2/metrics.jsonl").read_bytes())
    with run_server(smoke_run, compare=[run]) as server, browser.new_page(base_url=server.url) as page:
        page.goto("/#curves?stage=phase2")
        expect(page.locator(".tabs a")).to_have_text(["phase1", "phase2", "qa"])
        expect(page.locator(".warning")).to_contain_text("copy/phase2/metrics.jsonl: 1")
        labels = ["smoke train", "copy train"]
        expect(page.locator("figure").first.locator("bdi")).to_have_text(labels)


def click_in_view(page, link):
    """Clicks `link` and returns the scroll position at that time."""
    link.scroll_into_view_if_needed()
    position = page.evaluate("scrollY")
    assert position > 0
    link.click()
    return position


def test_scroll_position_survives_more_rows_back_and_reload(page, question):
    page.set_viewport_size({"width": 1000, "height": 400})
    page.goto("/#ask?" + urlencode({"q": question}))
    rows = page.locator("#retrievals .rows li")
    position = click_in_view(page, page.get_by_role("link", name="More rows"))
    expect(rows).to_have_count(16)  # all of them, so the link is gone
    assert page.evaluate("scrollY") == position

    position = click_in_view(page, rows.last.get_by_role("link"))
    expect(page.locator("h1")).to_be_visible()
    assert page.evaluate("scrollY") == 0
    page.go_back()
    expect(rows).to_have_count(16)
    assert page.evaluate("scrollY") == position

    page.evaluate("scrollTo(0, 321)")
    page.reload()
    expect(rows).to_have_count(16)
    assert page.evaluate("scrollY") == 321


def test_entity_search_ignores_accents_and_lists_every_match(page):
    page.goto("/#entities?search=emile")
    expect(page.locator(".entities a")).to_have_text(["Émile Zola"])
    page.goto("/#entities?search=quu")
    expect(page.locator(".entities a")).to_have_count(60)
    names = page.locator(".entities a").all_text_contents()
    page.get_by_role("link", name="Next").last.click()
    expect(page.locator(".entities a")).to_have_count(10)
    assert {*names, *page.locator(".entities a").all_text_contents()} == {f"Quux {n}" for n in range(70)}


@pytest.mark.slow
def test_start_screen_offers_blanks_only_before_fine_tuning(page, smoke_run, browser):
    page.goto("/")
    expect(page.locator(".welcome")).to_contain_text("Ask a question.")
    expect(page.locator(".welcome")).not_to_contain_text("___")
    with run_server(smoke_run / "phase2") as server, browser.new_page(base_url=server.url) as cloze_page:
        cloze_page.goto("/")
        expect(cloze_page.locator(".examples a")).to_contain_text(["___"] * 4)


def test_ask_view_explains_names_dropped_for_budget(page, smoke_run):
    catalog = Memory.open(smoke_run).catalogue
    *names, shortest = sorted(map(catalog.get_name, range(1, 5)), key=len, reverse=True)
    page.goto("/#ask?" + urlencode({"q": f"Who met {', '.join(names)}?"}))
    expect(page.locator(".question a")).to_have_text([*names, "answer"])
    expect(page.locator("#dropped-mentions")).to_have_count(0)
    page.goto("/#ask?" + urlencode({"q": f"Who met {', '.join(names)} and {shortest}?"}))
    expect(page.locator(".question .dropped")).to_have_text(shortest)
    expect(page.locator("#dropped-mentions")).to_contain_text(
        f"{shortest}. The model was trained with Budget.mentions = 4"
    )


@pytest.mark.slow
def test_ask_view_shows_both_memory_layers(browser, world, small_corpus, question, tmp_path):
    paths = (f"--corpus={small_corpus.directory}", f"--questions={world}/questions.jsonl", f"--out={tmp_path}")
    settings = ("--gin.Backbone.layers=3", "--gin.TRAIN_STEPS=1", "--gin.Loop.eval_batches=0")
    run_tome("run", *SMOKE, "--gin_file=models/tome2.gin", FROZEN, *paths, *settings)
    with run_server(tmp_path) as server, browser.new_page(base_url=server.url) as page:
        mentions = call_api(server, "inspect", q=question)["mentions"]
        assert mentions[1]["layers"][0] != mentions[1]["layers"][1]
        page.goto("/#ask?" + urlencode({"q": question}))
        expect(page.locator(".tabs a")).to_have_text(["Memory layer 1", "Memory layer 2", "Final retrieval"])
        expect_rows(page, mentions[0]["layers"][0])
        page.get_by_role("link", name="Memory layer 2").click()
        expect(page.locator(".tabs [aria-current]")).to_have_text("Memory layer 2")
        expect_rows(page, mentions[0]["layers"][1])
        page.locator("#mention-1").click()
        expect(page.locator(".tabs a")).to_have_text(["Memory layer 1", "Memory layer 2"])
        expect_rows(page, mentions[1]["layers"][1])


def test_page_displays_empty_results_and_errors(page):
    for fragment, message in {
        "#ask?q=Why": "these are guesses",
        "#ask?q=" + "of+" * 600: "and the model reads",
        "#entities?search=zzz": "No entity with rows",
        "#entity?name=Nobody": "no rows of an entity named 'Nobody'",
    }.items():
        page.goto(f"/{fragment}")
        expect(page.locator("#view")).to_contain_text(message)
    page.route("**/api/**", lambda route: route.abort())
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("The server is unreachable")


def test_views_fit_narrow_viewport(page, question):
    page.set_viewport_size({"width": 340, "height": 700})
    views = {f"ask?{urlencode({'q': question})}": ".answers", "entity?name=Common": ".title", "curves": ".charts"}
    for fragment, selector in views.items():
        page.goto(f"/#{fragment}")
        expect(page.locator(selector)).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_row_without_text_shows_placeholder(browser, smoke_run, tmp_path):
    file = Memory.open(smoke_run).export(tmp_path / "rows.parquet").out
    pq.write_table(pq.read_table(file, columns=["key", "value", "entity"]), file)
    entity = Memory.import_from(file, tmp_path / "bare").row(0).entity
    with (
        run_server(smoke_run / "phase2", memory=tmp_path / "bare") as server,
        browser.new_page(base_url=server.url) as page,
    ):
        assert call_api(server, "summary")["examples"] == []
        page.goto(f"/#entity?{urlencode({'name': entity})}")
        expect(page.locator(".rows li").first).to_have_text("This row was imported without its text.row 0")


@pytest.fixture(scope="module")
def reader_server(reader_run):
    with run_server(reader_run, min_probability=0) as server:
        yield server


def test_reader_view_highlights_spans_and_links_entities(browser, reader_server):
    entity = call_api(reader_server, "entities")["entities"][0]["name"]
    _, reply = post_question(reader_server, question := f"Who taught {entity}?")
    with browser.new_page(base_url=reader_server.url) as page:
        page.goto(f"/#ask?{urlencode({'q': question})}")
        expect(page.locator("#answers mark").first).to_have_text(reply["answers"][0]["text"])
        page.locator(".spans > .note").get_by_role("link", name=entity).click()
        expect(page.locator("h1")).to_have_text(entity)


def test_reader_view_shows_chain_and_abstention(browser, reader_server):
    _, reply = post_question(reader_server, "Who?")
    answer = reply["answers"][0]
    evidence = answer["evidence"][0] | {"text": "🙂 <b> is <i>.", "start": 2, "end": 5}
    chain = [{"question": question, "text": "<b>", "evidence": evidence} for question in ("<hr>?", "Where?")]
    reply["answers"] = [answer | {"chain": chain}]
    with browser.new_page(base_url=reader_server.url) as page:
        page.route("**/api/ask", lambda route: route.fulfill(json=reply))
        page.goto("/#ask?q=Who")
        expect(page.locator(".chain h4")).to_have_text(["<hr>? → <b>", "Where? → <b>"])
        expect(page.locator(".chain mark")).to_have_text(["<b>", "<b>"])
        reply["answers"] = []
        page.reload()
        expect(page.get_by_role("status")).to_have_text("No answer found in the documents.")


def test_page_prompts_for_token(browser, reader_run):
    token = "0123456789/abcdef"
    with (
        run_server(reader_run, create_server=Server, token=token) as server,
        browser.new_page(base_url=server.url) as page,
    ):
        page.goto("/#entities")
        for text, message in (("wrong", "This server needs a token."), (token, "Wrong token.")):
            expect(page.get_by_role("alert")).to_have_text(message)
            page.get_by_label("Token").press_sequentially(f"{text}\n")
        expect(page.locator(".entities li").first).to_be_visible()
