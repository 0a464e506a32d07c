//! A snapshot of each library's public API, so that a break shows in a diff.
//!
//! It is read from rustdoc's pages, since rustdoc's JSON needs a nightly toolchain.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{LIBRARIES, PORTABLE_FEATURES};

const OTHER_LIBRARIES: [&str; 3] = ["vramp-placement", "vramp-snapshot", "vramp-trace"];
const ENTITIES: [(&str, &str); 5] =
    [("&lt;", "<"), ("&gt;", ">"), ("&#39;", "'"), ("&quot;", "\""), ("&amp;", "&")];
/// Traits that rustdoc lists, and no stable program can name.
const UNSTABLE: [&str; 3] = [" Freeze for ", " UnsafeUnpin for ", " StructuralPartialEq for "];

/// Also fails on a warning of rustdoc. With `bless` it writes the snapshots, and otherwise compares.
pub fn run(shell: &Shell, bless: bool) -> Result<()> {
    let pages = |library: &str| format!("target/doc/{}", library.replace('-', "_"));
    let document = cmd!(shell, "cargo doc --locked --workspace {PORTABLE_FEATURES} --no-deps");
    document.env("RUSTDOCFLAGS", "-D warnings").run()?;
    for library in LIBRARIES.into_iter().chain(OTHER_LIBRARIES) {
        let (api, path) = (read(shell, Path::new(&pages(library)))?, format!("api/{library}.txt"));
        if bless {
            shell.write_file(&path, api)?;
        } else {
            let is_same = cmd!(shell, "diff -u {path} -").stdin(api).quiet().run().is_ok();
            ensure!(
                is_same,
                "the API has changed: if that is meant, run `cargo xtask api --bless`"
            );
        }
    }
    Ok(())
}

/// Each item's path, and under it its declaration, functions and traits.
fn read(shell: &Shell, pages: &Path) -> Result<String> {
    let (index, mut api) = (shell.read_file(pages.join("all.html"))?, String::new());
    let links = BTreeSet::from_iter(between(&index, "<li><a href=\"", "\""));
    for link in links.into_iter().filter(|link| link.ends_with(".html")) {
        let page = shell.read_file(pages.join(link))?;
        let own = page.split("id=\"blanket-implementations\"").next().unwrap_or_default();
        api += &format!("{}\n", link.trim_end_matches(".html"));
        let declaration = between(own, "<pre class=\"rust item-decl\">", "</pre>");
        let traits =
            between(own, "<h3 class=\"code-header\">", "</h3>").filter(|it| it.contains(" for "));
        let inherent = between(own, "id=\"implementations-list\"", "<h2 id=")
            .flat_map(|list| between(list, "<h4 class=\"code-header\">", "</h4>"));
        let lines = declaration.chain(inherent).chain(traits).map(text_of);
        let is_stable =
            |line: &String| !UNSTABLE.iter().any(|it| line.replace('!', "").contains(it));
        lines.filter(is_stable).for_each(|line| api += &format!("    {line}\n"));
    }
    ensure!(api.contains("pub fn "), "rustdoc's pages in {} have another form", pages.display());
    Ok(api)
}

fn between<'a>(text: &'a str, start: &'a str, end: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(start).skip(1).filter_map(move |rest| rest.split(end).next())
}

fn text_of(html: &str) -> String {
    let html = html.replace("<div class=\"where\">", " ");
    let text: String = html.split('<').map(|it| it.split_once('>').map_or(it, |it| it.1)).collect();
    let text =
        ENTITIES.iter().fold(text, |text, (entity, character)| text.replace(entity, character));
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
