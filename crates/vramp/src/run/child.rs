//! Waiting for the program, so that it gets the signals which are meant for it.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::witness::Witness;

/// Those that stop or continue a job go to its whole process group, and are left alone.
const FORWARDED: [c_int; 8] = {
    use libc::*;
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH]
};

/// What this process was told to do on `SIGPIPE`, read before Rust's runtime changes it.
static ON_SIGPIPE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = {
    extern "C" fn read() {
        // SAFETY: no handler is set yet, and the runtime is about to do the same.
        ON_SIGPIPE.store(unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) }, Relaxed);
    }
    read
};

/// `Command` would reset it, though a service manager may have made the program ignore it.
pub fn pass_on_sigpipe(command: &mut Command) {
    // SAFETY: a forked child may make that call.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGPIPE, ON_SIGPIPE.load(Relaxed));
            Ok(())
        })
    };
}

pub fn run(mut command: Command) -> io::Result<ExitStatus> {
    // SAFETY: each set is filled in before it is read. The closure makes only calls that a forked child may.
    unsafe {
        let (mut awaited, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        libc::sigemptyset(awaited.as_mut_ptr());
        for signal in FORWARDED.into_iter().chain([libc::SIGCHLD]) {
            libc::sigaddset(awaited.as_mut_ptr(), signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, awaited.as_ptr(), before.as_mut_ptr());
        // Where it is ignored, no child can be waited for.
        let (before, on_child) = (before.assume_init(), libc::signal(libc::SIGCHLD, libc::SIG_DFL));
        command.pre_exec(move || {
            libc::signal(libc::SIGCHLD, on_child);
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
            // This is the one signal that cannot be forwarded.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        });
        let mut child = command.spawn()?;
        let mut witness = Witness::start();
        let status = loop {
            if let Some(status) = child.try_wait()? {
                break status;
            }
            let mut info = MaybeUninit::<libc::siginfo_t>::uninit();
            let signal = libc::sigwaitinfo(awaited.as_ptr(), info.as_mut_ptr());
            if !FORWARDED.contains(&signal) {
                continue;
            }
            // A terminal sends its signals to the whole group.
            let is_for_group =
                witness.has_seen(signal) || info.assume_init().si_code == libc::SI_KERNEL;
            if !is_for_group || libc::getpgid(child.id() as libc::pid_t) != libc::getpgrp() {
                libc::kill(child.id() as libc::pid_t, signal);
            }
        };
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        Ok(status)
    }
}

/// Ends this process as the program has ended. If that fails, it returns the status that a shell would give.
pub fn die_of(signal: c_int) -> u8 {
    // SAFETY: none of these touches memory but its own argument.
    unsafe {
        // The program's core dump is the one to keep.
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    128 + signal as u8
}
