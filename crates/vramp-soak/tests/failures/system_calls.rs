//! Making chosen system calls of one thread and its offspring fail, through seccomp.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::mpsc;

use libc::c_long;

/// The calls by which vramp gets something or talks to a peer, each with an error that it can give.
const CALLS: [(c_long, i32); 24] = [
    (libc::SYS_accept4, libc::EMFILE),
    (libc::SYS_bind, libc::EACCES),
    (libc::SYS_clone3, libc::EAGAIN),
    (libc::SYS_connect, libc::EACCES),
    (libc::SYS_eventfd2, libc::EMFILE),
    (libc::SYS_fchmod, libc::EPERM),
    (libc::SYS_fchmodat, libc::EPERM),
    (libc::SYS_get_mempolicy, libc::EPERM),
    (libc::SYS_getrandom, libc::ENOSYS),
    (libc::SYS_getsockopt, libc::ENOBUFS),
    (libc::SYS_listen, libc::EADDRINUSE),
    (libc::SYS_madvise, libc::ENOMEM),
    (libc::SYS_mbind, libc::EPERM),
    (libc::SYS_memfd_create, libc::EMFILE),
    (libc::SYS_mmap, libc::ENOMEM),
    (libc::SYS_move_pages, libc::EPERM),
    (libc::SYS_openat, libc::EMFILE),
    (libc::SYS_pidfd_open, libc::EMFILE),
    (libc::SYS_ppoll, libc::ENOMEM),
    (libc::SYS_recvmsg, libc::ENOMEM),
    (libc::SYS_sched_setaffinity, libc::EPERM),
    (libc::SYS_sendmsg, libc::ENOBUFS),
    (libc::SYS_socket, libc::EMFILE),
    (libc::SYS_write, libc::ENOSPC),
];

/// Runs `body`, and fails each call for whose number `fails` says so. Says whether any did.
pub fn run_failing<T: Send>(
    fails: impl Fn(u64) -> bool,
    body: impl FnOnce() -> T + Send,
) -> (T, bool) {
    let (sender, receiver) = mpsc::channel();
    std::thread::scope(|scope| {
        let thread = scope.spawn(move || sender.send(confine()).map(|()| body()).unwrap());
        let (listener, mut count, mut has_failed) = (receiver.recv().unwrap(), 0, false);
        // It ends with the last confined thread, so one that is leaked shows too.
        while let Some(call) = next_call(&listener) {
            let is_due = may_fail(&call.data) && fails(count);
            count += u64::from(may_fail(&call.data));
            let errno = CALLS.iter().find(|it| it.0 == c_long::from(call.data.nr)).unwrap().1;
            let (error, flags) = if is_due {
                (-errno, 0)
            } else {
                (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32)
            };
            let reply = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
            // SAFETY: the request takes this structure.
            unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &reply) };
            has_failed |= is_due;
        }
        (thread.join().unwrap(), has_failed)
    })
}

fn may_fail(call: &libc::seccomp_data) -> bool {
    match c_long::from(call.nr) {
        // Rust's runtime aborts if it gets no small mapping, and the heap's are its own affair.
        libc::SYS_mmap => (2 << 20..32 << 20).contains(&call.args[1]),
        libc::SYS_write => call.args[0] > 2 && call.args[2] != 8, // Neither a message nor a wake-up.
        // Rust's own, for hash tables, would fall back on a file that it never closes.
        libc::SYS_getrandom => call.args[2] == 0,
        // Those with a timeout come in any number.
        libc::SYS_ppoll => call.args[2] == 0,
        _ => true,
    }
}

fn confine() -> OwnedFd {
    let step =
        |code: u32, jt: usize, k| libc::sock_filter { code: code as u16, jt: jt as u8, jf: 0, k };
    let mut filter = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for (index, (call, _)) in CALLS.into_iter().enumerate() {
        filter.push(step(
            libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K,
            CALLS.len() - index,
            call as u32,
        ));
    }
    filter.extend(
        [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_USER_NOTIF]
            .map(|it| step(libc::BPF_RET, 0, it)),
    );
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let (mode, flag) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the program outlives the call, and the descriptor is new.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        let listener = libc::syscall(libc::SYS_seccomp, mode, flag, &program);
        assert!(listener >= 0, "seccomp: {}", std::io::Error::last_os_error());
        OwnedFd::from_raw_fd(listener as i32)
    }
}

fn next_call(listener: &OwnedFd) -> Option<libc::seccomp_notif> {
    let mut interest = libc::pollfd { fd: listener.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    loop {
        // SAFETY: zeros are valid in the structure, and both calls get what they take.
        unsafe {
            assert_ne!(libc::poll(&mut interest, 1, 30_000), 0, "a thread hangs or is leaked");
            let mut call: libc::seccomp_notif = std::mem::zeroed();
            if interest.revents & libc::POLLHUP != 0 {
                return None;
            }
            if libc::ioctl(interest.fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) == 0 {
                return Some(call);
            }
        }
    }
}
