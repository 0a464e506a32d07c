//! Which top-level modules of a crate import from which.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use syn::{Expr, Item, Lit, Meta};

use super::paths::{Named, Paths};

/// Gives a source file's text, if the file exists.
pub type Read<'a> = &'a dyn Fn(&Path) -> Option<String>;

/// One path in the top-level module `from` that leads into the top-level module `to`.
pub struct Import {
    pub from: String,
    pub to: String,
    /// The name by which the crate's root offers it.
    pub name: String,
    pub file: PathBuf,
    pub line: usize,
}

#[derive(Default)]
pub struct Crate {
    pub modules: BTreeSet<String>,
    pub imports: Vec<Import>,
    /// For each re-export and definition of the root, the names at which its paths begin.
    root_names: BTreeMap<String, Vec<String>>,
}

impl Crate {
    pub fn read(root: &Path, read: Read) -> Result<Self> {
        let items = parse(root, read)?;
        let mut this = Self::default();
        for item in &items {
            let paths = Paths::of([item]);
            let inside = paths.named.iter().map(|it| &it.inside);
            let modules = inside.chain(paths.files.iter().map(|(path, _)| path));
            this.modules.extend(modules.filter_map(|path| path.first().cloned()));
            for named in paths.named {
                let start = named.segments.iter().find(|it| *it != "crate" && *it != "self");
                if let Some(name) = defined_name(item).or(named.alias) {
                    this.root_names.entry(name).or_default().extend(start.cloned());
                }
            }
        }
        this.add_file(root, root.parent().context("no folder")?, &[], &items, read)?;
        Ok(this)
    }

    /// Adds the imports of `module`, whose submodules lie in `folder`.
    fn add_file(
        &mut self,
        file: &Path,
        folder: &Path,
        module: &[String],
        items: &[Item],
        read: Read,
    ) -> Result<()> {
        let paths = Paths::of(items);
        for named in &paths.named {
            let Some((from, name)) = name_in_root(module, named) else { continue };
            let line = named.line;
            ensure!(name != "*", "{}:{line}: a glob of the root hides imports", file.display());
            for to in self.modules_behind(&name).into_iter().filter(|to| *to != from) {
                let (from, name, file) = (from.clone(), name.clone(), file.to_owned());
                self.imports.push(Import { from, to, name, file, line });
            }
        }
        for (path, declaration) in &paths.files {
            let folder = folder.join(path.join("/"));
            let usual = [folder.with_extension("rs"), folder.join("mod.rs")];
            let stated = stated_path(declaration).map(|it| file.with_file_name(it));
            let file = stated.into_iter().chain(usual).find(|it| read(it).is_some());
            let file = file.with_context(|| format!("{} has no source", folder.display()))?;
            self.add_file(&file, &folder, &[module, path].concat(), &parse(&file, read)?, read)?;
        }
        Ok(())
    }

    /// A definition in the root stands for all modules that it names, so it cannot hide a cycle.
    fn modules_behind(&self, name: &str) -> BTreeSet<String> {
        let is_known = self.modules.contains(name) || self.root_names.contains_key(name);
        let mut open = vec![if is_known { name } else { "*" }];
        let mut seen = BTreeSet::new();
        while let Some(name) = open.pop() {
            if seen.insert(name.to_owned()) && !self.modules.contains(name) {
                open.extend(self.root_names.get(name).into_iter().flatten().map(String::as_str));
            }
        }
        &seen & &self.modules
    }
}

/// If a path passes through the crate's root: its top-level module, and the name it takes there.
fn name_in_root(module: &[String], named: &Named) -> Option<(String, String)> {
    let module = [module, &named.inside].concat();
    let segments = named.segments.strip_prefix(&["self".to_owned()]).unwrap_or(&named.segments);
    let supers = segments.iter().take_while(|it| *it == "super").count();
    let name = match segments.first()?.as_str() {
        "crate" => segments.get(1),
        _ => segments.get(supers).filter(|_| supers == module.len()),
    };
    module.first().cloned().zip(name.cloned())
}

fn parse(file: &Path, read: Read) -> Result<Vec<Item>> {
    let text = read(file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(syn::parse_file(&text).with_context(|| format!("cannot parse {}", file.display()))?.items)
}

fn defined_name(item: &Item) -> Option<String> {
    let ident = match item {
        Item::Const(it) => &it.ident,
        Item::Enum(it) => &it.ident,
        Item::Fn(it) => &it.sig.ident,
        Item::Static(it) => &it.ident,
        Item::Struct(it) => &it.ident,
        Item::Trait(it) => &it.ident,
        Item::Type(it) => &it.ident,
        _ => return None,
    };
    Some(ident.to_string())
}

/// The value of a `#[path]`.
fn stated_path(module: &syn::ItemMod) -> Option<String> {
    module.attrs.iter().find_map(|attribute| match &attribute.meta {
        Meta::NameValue(pair) if pair.path.is_ident("path") => match &pair.value {
            Expr::Lit(syn::ExprLit { lit: Lit::Str(path), .. }) => Some(path.value()),
            _ => None,
        },
        _ => None,
    })
}
