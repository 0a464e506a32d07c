//! From a stack of return addresses to the line that the program's author wrote.

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;

use addr2line::Loader;
use vramp_run_log::Frame;

/// Source files with one of these in their path are a library's, though they are compiled into the program.
const LIBRARY_SOURCES: [&str; 12] = [
    "/usr/include/",
    "/include/c++/",
    "/usr/local/cuda",
    "/include/cuda_runtime",
    "/thrust/",
    "/cub/",
    "/cccl/",
    "/rustc/",
    "/.cargo/registry/",
    "/.cargo/git/",
    "/rustlib/",
    "/sysdeps/",
];
/// How the names of CUDA's own libraries and functions begin.
const CUDA_MODULES: [&str; 3] = ["libcuda.so", "libcudart", "libvramp-real-driver"];
const CUDA_FUNCTIONS: [&str; 3] = ["cuda", "__cuda", "libcudart_static_"];

#[derive(Default)]
pub struct Symbols {
    modules: HashMap<PathBuf, Option<Loader>>,
}

/// One function on a stack. A frame has several if some were inlined.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Caller {
    /// `file:line`, or without debug information `module+address`.
    pub place: String,
    pub function: Option<String>,
    origin: Origin,
}

/// The first is the best to name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    OwnSource,
    NoSource,
    LibrarySource,
    Cuda,
}

impl Symbols {
    /// The innermost caller that is the program's own, as far as can be told.
    pub fn call_site(&mut self, frames: &[Frame]) -> Caller {
        let callers = frames.iter().flat_map(|frame| self.callers_at(frame));
        let unknown =
            || Caller { place: "other places".into(), function: None, origin: Origin::NoSource };
        callers.min_by_key(|caller| caller.origin).unwrap_or_else(unknown)
    }

    fn callers_at(&mut self, frame: &Frame) -> Vec<Caller> {
        let load = || Loader::new(&frame.module).ok();
        let loader = self.modules.entry(frame.module.clone()).or_insert_with(load).as_ref();
        // A return address is that of the instruction after the call.
        let address = frame.address.saturating_sub(1);
        let symbol = loader.and_then(|it| it.find_symbol(address));
        let symbol = symbol.map(|name| addr2line::demangle_auto(name.into(), None).into_owned());
        let with_lines =
            loader.map(|it| callers_with_lines(it, address, &symbol)).unwrap_or_default();
        if !with_lines.is_empty() {
            return with_lines;
        }
        let module = frame.module.file_name().unwrap_or_default().to_string_lossy();
        let is_cuda = CUDA_MODULES.iter().any(|it| module.starts_with(it))
            || symbol
                .as_ref()
                .is_some_and(|name| CUDA_FUNCTIONS.iter().any(|it| name.starts_with(it)));
        let origin = if is_cuda { Origin::Cuda } else { Origin::NoSource };
        vec![Caller { place: format!("{module}+{address:#x}"), function: symbol, origin }]
    }
}

fn callers_with_lines(loader: &Loader, address: u64, symbol: &Option<String>) -> Vec<Caller> {
    let Ok(mut frames) = loader.find_frames(address) else { return Vec::new() };
    let caller = |frame: addr2line::Frame<'_, _>| {
        let (file, line) = frame.location.and_then(|it| it.file.zip(it.line))?;
        let function = frame.function.and_then(|it| Some(it.demangle().ok()?.into_owned()));
        // The C library's own debug information has relative paths.
        let is_library =
            LIBRARY_SOURCES.iter().any(|it| file.contains(it)) || file.starts_with("./csu");
        let origin = if is_library { Origin::LibrarySource } else { Origin::OwnSource };
        Some(Caller {
            place: format!("{file}:{line}"),
            function: function.or(symbol.clone()),
            origin,
        })
    };
    std::iter::from_fn(|| frames.next().ok().flatten()).filter_map(caller).collect()
}

impl fmt::Display for Caller {
    /// The names come from files, and must not steer a terminal.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let function = self.function.as_ref().map_or(String::new(), |name| format!(" in {name}"));
        f.write_str(&format!("{}{function}", self.place).replace(char::is_control, " "))
    }
}
