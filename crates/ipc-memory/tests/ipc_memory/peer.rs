//! Another process: this test again, which obeys one line at a time and answers each.

use std::any::Any;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use device_cache::Instance;
use gpu_sys::Device;
use ipc_memory::{
    AllocationClient, AllocationService, Backing, Config, Connection, Importer, Result, SharedPool,
};

use crate::rig::*;

const ROLE: &str = "VRAMP_TEST_PEER";
const ANSWER: &str = "answer: ";
pub const NOBODY: u32 = 65534;

/// It is killed when dropped.
pub struct Peer {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Peer {
    pub fn start(rig: &Rig) -> Self {
        Self::start_as(rig, "plain")
    }

    /// One with no privileges, that cannot take another process's descriptors.
    pub fn start_confined(rig: &Rig) -> Self {
        std::fs::set_permissions(rig.path(""), std::os::unix::fs::PermissionsExt::from_mode(0o777))
            .unwrap();
        Self::start_as(rig, "confined")
    }

    fn start_as(rig: &Rig, role: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", &rig.test, "--include-ignored", "--nocapture"]).env(ROLE, role);
        let mut child = command
            .current_dir(rig.path(""))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Self { answers: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn tell(&mut self, line: impl std::fmt::Display) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn answer(&mut self) -> String {
        self.try_answer().expect("the peer has died")
    }

    fn try_answer(&mut self) -> Option<String> {
        let mut lines = (&mut self.answers).lines().map(Result::unwrap);
        lines.find_map(|line| Some(line.split_once(ANSWER)?.1.to_owned()))
    }

    /// `None` if it has died.
    pub fn try_ask(&mut self, line: impl std::fmt::Display) -> Option<String> {
        writeln!(self.child.stdin.as_ref()?, "{line}").ok().and_then(|()| self.try_answer())
    }

    pub fn ask(&mut self, line: impl std::fmt::Display) -> String {
        self.try_ask(line).expect("the peer has died")
    }

    #[track_caller]
    pub fn run(&mut self, line: impl std::fmt::Display) {
        assert_eq!(self.ask(line), "");
    }

    /// Children that it has forked live for as long as the result.
    pub fn kill_and_reap(mut self) -> Option<std::process::ChildStdin> {
        self.child.stdin.take()
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub fn serve_if_peer(open: impl FnOnce() -> Device) {
    let Ok(role) = std::env::var(ROLE) else { return };
    if role == "confined" {
        confine();
    }
    let (instance, config) = (instance_on(&open()), Config::new());
    let mut state =
        State { instance, config, pool: None, importer: None, client: None, kept: Vec::new() };
    for line in std::io::stdin().lines() {
        let line = line.unwrap();
        let answer = state.obey(&line.split(' ').collect::<Vec<_>>());
        println!("{ANSWER}{}", answer.unwrap_or_else(|error| format!("{:?}", error.kind())));
    }
    std::process::exit(0);
}

fn confine() {
    let step = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let is = |call: libc::c_long, skip| {
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, skip, call as u32)
    };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        is(libc::SYS_pidfd_getfd, 3),
        is(libc::SYS_pidfd_open, 2),
        is(libc::SYS_ptrace, 1),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    unsafe {
        assert!(libc::geteuid() != 0 || libc::setgid(NOBODY) == 0 && libc::setuid(NOBODY) == 0);
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
        assert_eq!(libc::syscall(libc::SYS_pidfd_getfd, -1, 0, 0), -1);
    }
    assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EPERM));
}

struct State {
    instance: Instance,
    config: Config,
    pool: Option<SharedPool>,
    importer: Option<Importer>,
    client: Option<AllocationClient>,
    kept: Vec<Box<dyn Any>>,
}

impl State {
    fn obey(&mut self, words: &[&str]) -> Result<String> {
        let (instance, config) = (&self.instance.clone(), self.config.clone());
        let (device, number) =
            (instance.stream().device(), |word: &str| word.parse::<usize>().unwrap());
        match *words {
            ["allow", uid] => self.config = config.allow_user(number(uid) as u32),
            ["legacy"] => self.config = config.backing(Backing::Legacy),
            ["pool"] => self.pool = Some(SharedPool::bind("pool", device, config)?),
            ["service"] => {
                self.kept.push(Box::new(AllocationService::bind("service", device, config)?))
            }
            ["importer"] => self.importer = Some(Importer::connect("pool", device, config)?),
            ["client"] => self.client = Some(AllocationClient::connect("service", device, config)?),
            ["share", len, value] => {
                return Ok(ticket_for(
                    self.pool.as_ref().unwrap(),
                    instance,
                    number(len),
                    number(value) as u8,
                )
                .to_string());
            }
            ["open", ticket] => {
                let buffer = self.importer.as_mut().unwrap().open(&ticket.parse()?, instance)?;
                let answer = format!("{} {:?}", buffer.len(), ends(&buffer));
                self.kept.push(Box::new(buffer));
                return Ok(answer);
            }
            ["alloc", len] => {
                let mut buffer = self.client.as_mut().unwrap().alloc(instance, number(len))?;
                mark(&mut buffer, 1)?;
                self.kept.push(Box::new(buffer));
            }
            ["trim"] => return Ok(self.pool.as_ref().unwrap().trim()?.to_string()),
            ["held"] => return Ok(self.pool.as_ref().unwrap().stats().held_blocks.to_string()),
            ["mapped"] => {
                return Ok(
                    (device.resources().mappings + device.resources().opened_handles).to_string()
                );
            }
            ["drop"] => self.kept.clear(),
            ["close"] => (self.pool, self.importer, self.client) = Default::default(),
            ["abort"] => {
                self.importer.take().into_iter().for_each(Importer::abort);
                self.client.take().into_iter().for_each(AllocationClient::abort);
            }
            // The child has a copy of every socket until the test ends, and does nothing else.
            ["fork"] if unsafe { libc::fork() } == 0 => unsafe {
                libc::poll(
                    &mut libc::pollfd { fd: 0, events: 0, revents: 0 },
                    1,
                    LONG.as_millis() as i32,
                );
                libc::_exit(0);
            },
            ["fork"] => {}
            ["echo"] => {
                let mut connection = Connection::connect("listener", instance, config)?;
                connection.establish()?;
                let mut message = instance.alloc(64 * KIB)?;
                loop {
                    connection.receive(&mut message)?;
                    connection.send(&message)?;
                }
            }
            ["keep", "allocating"] => loop {
                self.obey(&["alloc", "3000000"])?;
                self.kept.truncate(fastrand::usize(..8));
            },
            ["other", "program"] => return Ok(crate::legacy::make_handle(device, &mut self.kept)),
            ["read", handle, offset] => {
                return Ok(crate::legacy::read_by_handle(instance, handle, number(offset)));
            }
            _ => panic!("unknown command {words:?}"),
        }
        Ok(String::new())
    }
}
