//! Noting calls and resources for `--summary`, `--leak-check` and `--report`.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use gpu_sys::ProcessMutex;
use gpu_sys::lock::rank;
use vramp_run_log::{Call, Frame, Held, Kind, SiteId, Writer};

use crate::driver::{DEINITIALIZED, SUCCESS, Status};

const MAX_FRAMES: usize = 48;

struct Settings {
    folder: Option<PathBuf>,
    has_sites: bool,
    has_traces: bool,
}

static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    folder: std::env::var_os(vramp_run_log::FOLDER_VARIABLE).map(PathBuf::from),
    has_sites: std::env::var_os(vramp_run_log::SITES_VARIABLE).is_some(),
    has_traces: std::env::var_os(vramp_run_log::TRACES_VARIABLE).is_some(),
});

/// It is made at the first use. That fails in a process which has outlived `vramp run`, and its folder.
static WRITER: ProcessMutex<rank::Leaf, Option<Option<Writer>>> = ProcessMutex::new();

fn with_writer<T>(body: impl FnOnce(&mut Writer) -> T) -> Option<T> {
    let folder = SETTINGS.folder.as_ref()?;
    let create = || {
        let program = std::env::current_exe().unwrap_or_default();
        Writer::create(folder, program.file_name()?.to_string_lossy().into()).ok()
    };
    WRITER.lock().get_or_insert_with(create).as_mut().map(body)
}

/// Where a device's trace goes, if one is wanted.
pub fn trace_path() -> Option<PathBuf> {
    SETTINGS.has_traces.then(|| with_writer(|it| it.folder().join("{device}.csv"))).flatten()
}

/// Makes a request for memory: by `serve`, or by `real` if that gives `None`. `handle` reads the result.
pub fn allocate(
    (call, kind): (Call, Option<Kind>),
    serve: impl FnOnce() -> Option<Status>,
    real: impl FnOnce() -> Status,
    handle: impl FnOnce() -> (u64, usize),
) -> Status {
    if !is_kept() {
        return serve().unwrap_or_else(real);
    }
    let site = kind.and_then(site_of);
    let _tag = site.filter(|_| SETTINGS.has_traces).map(|it| device_cache::tag(it.to_string()));
    let served = serve();
    with_writer(|writer| writer.count_call(call, served.is_some()));
    let status = served.unwrap_or_else(real);
    note(status, kind.zip(site), handle)
}

/// Notes the resource that a call with this `status` has made.
pub fn acquire(kind: Kind, status: Status, handle: impl FnOnce() -> (u64, usize)) -> Status {
    note(status, site_of(kind).map(|site| (kind, site)), handle)
}

fn note(
    status: Status,
    site: Option<(Kind, SiteId)>,
    handle: impl FnOnce() -> (u64, usize),
) -> Status {
    if let Some((kind, site)) = site.filter(|_| status == SUCCESS) {
        let (handle, bytes) = handle();
        with_writer(|writer| writer.acquire(kind, handle, Held { site, bytes: bytes as u64 }));
    }
    status
}

/// It is noted before the `call`, after which another thread may be given the same handle.
pub fn release(kind: Kind, handle: u64, call: impl FnOnce() -> Status) -> Status {
    if !SETTINGS.has_sites {
        return call();
    }
    let (held, status) = (with_writer(|writer| writer.release(kind, handle)).flatten(), call());
    // A destructor that runs after the driver has shut down has done all that it can.
    if let Some(held) = held.filter(|_| !matches!(status, SUCCESS | DEINITIALIZED)) {
        with_writer(|writer| writer.acquire(kind, handle, held));
    }
    status
}

/// Follows a wait for the GPU.
#[inline(always)]
pub fn step(status: Status) -> Status {
    if SETTINGS.has_sites {
        with_writer(Writer::note_wait);
    }
    status
}

pub fn note_bypass() {
    with_writer(Writer::note_bypass);
}

pub fn is_kept() -> bool {
    SETTINGS.folder.is_some()
}

pub fn has_sites() -> bool {
    SETTINGS.has_sites
}

/// The loader is asked outside the lock, since a library's initialiser may call us under the loader's.
fn site_of(kind: Kind) -> Option<SiteId> {
    if !SETTINGS.has_sites {
        return None;
    }
    let mut addresses = Vec::with_capacity(MAX_FRAMES);
    backtrace::trace(|frame| {
        addresses.push(frame.ip().addr());
        addresses.len() < MAX_FRAMES
    });
    with_writer(|writer| writer.find_site(kind, &addresses))?.or_else(|| {
        let own = frame_at(site_of as *const () as usize)?.module;
        let frames = addresses.iter().filter_map(|&it| frame_at(it)).filter(|it| it.module != own);
        let frames = frames.collect();
        with_writer(|writer| writer.add_site(kind, &addresses, frames))?.ok()
    })
}

fn frame_at(address: usize) -> Option<Frame> {
    /// The start of glibc's `struct link_map`.
    #[repr(C)]
    struct LinkMap {
        load_bias: usize,
        name: *const c_char,
    }
    const RTLD_DL_LINKMAP: i32 = 2;
    let (mut info, mut map) = (MaybeUninit::uninit(), std::ptr::null_mut::<c_void>());
    // SAFETY: after a success, `map` is the entry of a module that is on this thread's stack.
    let (bias, name) = unsafe {
        if libc::dladdr1(address as _, info.as_mut_ptr(), &mut map, RTLD_DL_LINKMAP) == 0 {
            return None;
        }
        let LinkMap { load_bias, name } = *map.cast::<LinkMap>();
        (load_bias, OsStr::from_bytes(CStr::from_ptr(name).to_bytes()))
    };
    // The program itself has no name there.
    let module = if name.is_empty() { std::env::current_exe() } else { std::path::absolute(name) };
    Some(Frame { module: module.ok()?, address: (address - bias) as u64 })
}
