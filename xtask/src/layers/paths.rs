//! The paths that Rust source names, outside test code.

use proc_macro2::{TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Item, Meta, Token, UseTree};

/// One path in the source.
pub struct Named {
    /// The inline modules around it, outermost first.
    pub inside: Vec<String>,
    pub segments: Vec<String>,
    /// The name that a `use` gives it.
    pub alias: Option<String>,
    pub line: usize,
}

/// What some items name.
#[derive(Default)]
pub struct Paths {
    pub named: Vec<Named>,
    /// The modules with files of their own, each after the inline modules around it.
    pub files: Vec<(Vec<String>, syn::ItemMod)>,
    inside: Vec<String>,
}

impl Paths {
    pub fn of<'a>(items: impl IntoIterator<Item = &'a Item>) -> Self {
        let mut paths = Self::default();
        items.into_iter().for_each(|item| paths.visit_item(item));
        paths
    }

    fn add(&mut self, segments: Vec<String>, alias: Option<String>, at: proc_macro2::Span) {
        let (inside, line) = (self.inside.clone(), at.start().line);
        self.named.push(Named { inside, segments, alias, line });
    }

    fn add_tree(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |last: &dyn ToString| [prefix, &[last.to_string()]].concat();
        match tree {
            UseTree::Path(it) => self.add_tree(&with(&it.ident), &it.tree),
            UseTree::Group(it) => it.items.iter().for_each(|tree| self.add_tree(prefix, tree)),
            UseTree::Glob(it) => self.add(with(&"*"), Some("*".into()), it.star_token.span),
            UseTree::Rename(it) => {
                self.add(with(&it.ident), Some(it.rename.to_string()), it.ident.span());
            }
            UseTree::Name(it) => {
                let alias = prefix.last().filter(|_| it.ident == "self").cloned();
                self.add(with(&it.ident), alias.or(Some(it.ident.to_string())), it.ident.span());
            }
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item(&mut self, item: &Item) {
        if !is_test_code(attributes(item)) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item_fn(&mut self, function: &syn::ImplItemFn) {
        if !is_test_code(&function.attrs) {
            visit::visit_impl_item_fn(self, function);
        }
    }

    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        self.inside.push(module.ident.to_string());
        match &module.content {
            Some((_, items)) => items.iter().for_each(|item| self.visit_item(item)),
            None => self.files.push((self.inside.clone(), module.clone())),
        }
        self.inside.pop();
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = path.segments.iter().map(|it| it.ident.to_string()).collect();
        self.add(segments, None, path.segments[0].ident.span());
        visit::visit_path(self, path);
    }

    /// The arguments of macros and attributes, which `syn` leaves unparsed.
    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        let mut colons = 0;
        for token in tokens.clone() {
            match (&token, self.named.last_mut()) {
                (TokenTree::Ident(it), Some(path)) if colons == 2 => {
                    path.segments.push(it.to_string());
                }
                (TokenTree::Ident(it), _) => self.add(vec![it.to_string()], None, it.span()),
                (TokenTree::Group(it), _) => self.visit_token_stream(&it.stream()),
                _ => {}
            }
            let is_colon = matches!(token, TokenTree::Punct(it) if it.as_char() == ':');
            colons = if is_colon { colons + 1 } else { 0 };
        }
    }

    /// `pub(in crate::x)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

/// Whether a `#[cfg]` among them holds only in a test build.
fn is_test_code(attributes: &[Attribute]) -> bool {
    fn needs_test(condition: &Meta) -> bool {
        match condition {
            Meta::List(list) if list.path.is_ident("cfg") || list.path.is_ident("all") => list
                .parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)
                .is_ok_and(|parts| parts.iter().any(needs_test)),
            other => other.path().is_ident("test"),
        }
    }
    attributes.iter().any(|attribute| needs_test(&attribute.meta))
}

fn attributes(item: &Item) -> &[Attribute] {
    match item {
        Item::Const(it) => &it.attrs,
        Item::Enum(it) => &it.attrs,
        Item::Fn(it) => &it.attrs,
        Item::Impl(it) => &it.attrs,
        Item::Macro(it) => &it.attrs,
        Item::Mod(it) => &it.attrs,
        Item::Static(it) => &it.attrs,
        Item::Struct(it) => &it.attrs,
        Item::Trait(it) => &it.attrs,
        Item::Type(it) => &it.attrs,
        Item::Use(it) => &it.attrs,
        _ => &[],
    }
}
