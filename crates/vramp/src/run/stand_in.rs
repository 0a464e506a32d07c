//! Putting the stand-in library where the loader takes it for the CUDA driver.

use std::borrow::Cow;
use std::env::var_os;
use std::ffi::{CStr, OsStr, OsString, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::failure::Failure;

const EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stand-in.so"));
const DRIVER: &str = "libcuda.so.1";
/// The name under which the stand-in depends on the real driver.
const REAL_DRIVER: &str = "libvramp-real-driver.so";

/// Sets the variables that make `command` use the stand-in. Says whether it has, which needs a driver.
pub fn prepare(command: &mut Command) -> Result<bool, Failure> {
    let Some(driver) = real_driver() else { return Ok(false) };
    let parent = cache_folder()?;
    let folder =
        install(&library()?, &driver, &parent).map_err(|it| Failure::NoCache(parent, it))?;
    // The preload serves a program with a search path of its own. The path serves one that drops the preload.
    command.env("LD_LIBRARY_PATH", prepend(folder.as_os_str(), "LD_LIBRARY_PATH"));
    command.env("LD_PRELOAD", append("LD_PRELOAD", folder.join(DRIVER).as_os_str()));
    // AddressSanitizer would otherwise refuse to run behind any preloaded library.
    command.env("ASAN_OPTIONS", prepend("verify_asan_link_order=0".as_ref(), "ASAN_OPTIONS"));
    Ok(true)
}

/// The file that a program would load. The function is one that the stand-in of an outer `vramp run` lacks.
fn real_driver() -> Option<PathBuf> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: loading the driver runs only its initialisers, and it stays loaded while its name is read.
    unsafe {
        let library = std::mem::ManuallyDrop::new(libloading::Library::new(DRIVER).ok()?);
        let function = *library.get::<*const c_void>("cuDriverGetVersion").ok()?;
        (libc::dladdr(function, info.as_mut_ptr()) != 0).then_some(())?;
        let name = CStr::from_ptr(info.assume_init().dli_fname);
        Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize().ok()
    }
}

fn library() -> Result<Cow<'static, [u8]>, Failure> {
    if !EMBEDDED.is_empty() {
        return Ok(EMBEDDED.into());
    }
    let beside =
        std::env::current_exe().unwrap_or_default().with_file_name("deps/libvramp_stand_in.so");
    let missing = "an installed debug build has no library for `vramp run`: build it for release";
    std::fs::read(beside).map(Cow::from).map_err(|_| Failure::Usage(missing))
}

fn cache_folder() -> Result<PathBuf, Failure> {
    let named = var_os("VRAMP_CACHE_DIR").filter(|it| !it.is_empty()).map(PathBuf::from);
    let folder = named.or_else(|| Some(dirs::cache_dir()?.join("vramp")));
    let folder = folder.and_then(|it| std::path::absolute(it).ok());
    let is_usable =
        |it: &PathBuf| !it.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte));
    let advice = "set VRAMP_CACHE_DIR to a folder with no space and none of `:;$` in its path, which the loader cannot take";
    folder.filter(is_usable).ok_or(Failure::Usage(advice))
}

/// The folder outlives this command, as the program's children may. It appears whole or not at all.
fn install(library: &[u8], driver: &Path, parent: &Path) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    (library, driver).hash(&mut hasher);
    let folder = parent.join(format!("run-{:016x}", hasher.finish()));
    if folder.join(DRIVER).exists() {
        return Ok(folder);
    }
    // A cleaner of old files may have left the links.
    let _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(parent)?;
    let draft = tempfile::tempdir_in(parent)?;
    std::fs::write(draft.path().join(DRIVER), library)?;
    symlink(DRIVER, draft.path().join("libcuda.so"))?;
    symlink(driver, draft.path().join(REAL_DRIVER))?;
    match std::fs::rename(&draft, &folder) {
        Err(error) if !folder.join(DRIVER).exists() => Err(error),
        _ => Ok(folder),
    }
}

fn prepend(item: &OsStr, variable: &str) -> OsString {
    join([Some(item.into()), var_os(variable)])
}

fn append(variable: &str, item: &OsStr) -> OsString {
    join([var_os(variable), Some(item.into())])
}

/// An empty item of a search path would mean the working directory.
fn join(items: [Option<OsString>; 2]) -> OsString {
    Vec::from_iter(items.into_iter().flatten().filter(|it| !it.is_empty())).join(OsStr::new(":"))
}
