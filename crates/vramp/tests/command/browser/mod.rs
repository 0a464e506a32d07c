//! The report in a real browser, offline.

mod access;
mod charts;
mod chromium;
mod refusals;

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::job::Job;
use crate::report::{HOSTILE, long_trace, snapshot_of_ours};
use crate::{Folder, repository};
use chromium::Chromium;

/// How many pixels of a canvas have this colour. Reading it twice would log a warning, so a copy is read.
fn pixels(browser: &mut Chromium, canvas: &str, [red, green, blue]: [u8; 3]) -> u64 {
    let count = browser.evaluate(&format!(
        "{{ const canvas = document.querySelector({canvas:?});
            const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext('2d');
            copy.drawImage(canvas, 0, 0);
            const {{ data }} = copy.getImageData(0, 0, canvas.width, canvas.height);
            return data.filter((red, at) =>
                at % 4 == 0 && red == {red} && data[at + 1] == {green} && data[at + 2] == {blue}).length; }}"
    ));
    count.as_u64().unwrap()
}

/// The lengths in pixels of the lines that a chart draws in PyTorch's colour.
fn pytorch_lines(browser: &mut Chromium, chart: &str) -> Vec<f64> {
    let lengths = browser.evaluate(&format!(
        "[...document.querySelectorAll('{chart} .scatterlayer .js-line')]
            .filter((it) => it.style.stroke == 'rgb(210, 73, 63)').map((it) => it.getTotalLength())"
    ));
    serde_json::from_value(lengths).unwrap()
}

const UNUSED: [u8; 3] = [0xf1, 0xe4, 0xc8];

#[test]
#[ignore = "needs Chromium"]
fn a_snapshot_is_drawn_and_answers_the_mouse() {
    let (folder, mut browser) = (Folder::new(), Chromium::start());
    browser.open(&folder.report(&repository("samples/train.pickle"), ""));
    let parts = ["#figures", "#allocators", "#waste", "#site-table", "#blocks"];
    insta::assert_snapshot!(
        parts.map(|part| browser.text(part).replace("\t\n", "\t")).join("\n\n")
    );
    for (chart, count) in [("#memory-chart", 1), ("#stream-charts", 2)] {
        let lengths = pytorch_lines(&mut browser, chart);
        assert!(lengths.len() == count && lengths.iter().all(|&it| it > 900.0), "{lengths:?}");
    }

    // 220 MiB are unused, and a row of 20 pixels' height is a twelfth of 494 MiB.
    let width = browser.evaluate("document.querySelector('#map canvas').width").as_f64().unwrap();
    let drawn = pixels(&mut browser, "#map canvas", UNUSED) as f64 / (20.0 * width) * 494.0 / 12.0;
    assert!((217.0..=221.0).contains(&drawn), "{drawn} MiB");
    browser.mouse("Moved", "#map canvas", 0.5);
    assert!(browser.text("#tip").starts_with("80.00 MiB block, for a request of 80.00 MiB"));

    for (action, across) in [("Moved", 0.5), ("Pressed", 0.5), ("Moved", 0.75), ("Released", 0.75)]
    {
        browser.mouse(action, "#memory-chart .nsewdrag", across);
    }
    browser.click("#allocator-buttons button:nth-of-type(2)");
    assert!(browser.text("#map-title").contains("paged"));
    assert_eq!(pixels(&mut browser, "#map canvas", UNUSED), 0);
    let starts = browser.evaluate("charts.map((it) => Math.round(it.layout.xaxis.range[0] / 10))");
    assert_eq!(starts, json!([11, 11]));

    assert!(!browser.text("#blocks").contains("_call_impl"));
    browser.click("#blocks summary");
    assert!(browser.text("#blocks").contains("_call_impl"));
    browser.assert_quiet();
}

#[test]
#[ignore = "needs Chromium"]
fn text_from_a_file_stays_text() {
    let (folder, mut browser) = (Folder::new(), Chromium::start());
    let frames = vec![json!({"filename": HOSTILE, "name": HOSTILE, "line": 1}); 2];
    let entry = |action| json!({"action": action, "addr": 0, "size": 9, "stream": 0, "frames": frames, "user_metadata": HOSTILE});
    let snapshot = json!({"segments": [], "device_traces": [[entry("alloc"), entry("oom")]]});
    let name = "<img src=x onerror=alert(1)>.json";
    for file in [folder.file(name, &snapshot.to_string()), snapshot_of_ours(&folder)] {
        browser.open(&folder.report(&file, ""));
        assert_eq!(browser.text("h1"), file.file_name().unwrap().to_str().unwrap());
        for part in ["#refusal", "#site-table", "#blocks"] {
            assert!(browser.text(part).contains(HOSTILE), "{part}");
        }
        assert_eq!(
            browser.evaluate("[document.images.length, document.scripts.length]"),
            json!([0, 3])
        );
        browser.assert_quiet();
    }
    browser.mouse("Moved", "#map canvas", 0.5);
    browser.click("#map canvas");
    assert!(browser.text("#map-scrubber output").contains(HOSTILE));
    assert!(browser.text("#tip").contains(HOSTILE) && browser.text("#map").contains(HOSTILE));
    browser.assert_quiet();
}

fn check_page(browser: &mut Chromium, page: &Path, expected: &str) {
    browser.open(page);
    let text = browser.text("main");
    assert!(text.contains(expected), "{text}");
    assert!(!["NaN", "undefined", "null", "Infinity"].iter().any(|it| text.contains(it)), "{text}");
    assert!(page.metadata().unwrap().len() < 9 << 20);
    browser.assert_quiet();
}

#[test]
#[ignore = "needs Chromium"]
fn files_with_little_or_much_in_them_make_sound_pages() {
    let (folder, mut browser) = (Folder::new(), Chromium::start());
    let mut check = |page: PathBuf, expected| check_page(&mut browser, &page, expected);
    let sample = |name| repository(&format!("samples/{name}"));
    check(folder.report(&sample("no_history.pickle"), ""), "81.17 MiB");
    check(folder.report(&sample("graph_and_oom.pickle"), ""), "1.00 TiB was refused");
    check(folder.report(&sample("rmm_log.csv"), "--limit 8MiB"), "It does not fit");
    check(folder.report(&folder.trace("alloc,0,8,0"), "--limit 8MiB"), "under a limit of 8.00 MiB");
    check(folder.report(&sample("rmm_log.csv"), ""), "simulated. The log does not say what RMM");
    let mut job = Job::fragmented();
    job.segment(400, 20, 0).release(400).refuse(150, 10, &[]);
    let no_layout = job.skip("segment_free").write(&folder);
    check(folder.report(&no_layout, ""), "150.00 MiB was refused: the file does not say why");
    check(folder.report(&folder.trace(""), ""), "0 calls");
    check(folder.report(&folder.trace("alloc,0,0,0"), ""), "1 call on 1 stream");
    check(folder.report(&folder.file("empty.json", r#"{"segments": []}"#), ""), "0 blocks");
    check(folder.report(&long_trace(&folder, 20_000, 1000), ""), "19,003 calls");
}

#[test]
#[ignore = "needs Chromium"]
fn a_million_calls_make_a_sound_page() {
    let folder = Folder::new();
    let page = folder.report(&long_trace(&folder, 1_000_000, 1000), "");
    check_page(&mut Chromium::start(), &page, "999,003 calls");
}

#[test]
#[ignore = "needs Chromium"]
fn what_sleeps_is_named_and_not_counted() {
    let (folder, mut browser) = (Folder::new(), Chromium::start());
    let [trace, snapshot] = crate::sleep::taking_turns(&folder);
    for (file, place, word) in [(trace, "#curves", "asleep"), (snapshot, "#figures", "Asleep")] {
        browser.open(&folder.report(&file, ""));
        assert!(
            browser
                .text("#map-hint")
                .contains("Asleep, and not counted here: 60.00 MiB in engine.")
        );
        assert!(
            browser.text("#map-title").contains("100.00 MiB reserved"),
            "{}",
            browser.text("#map-title")
        );
        assert!(browser.text(place).contains(word));
    }
}
