//! The thread that serves a socket: it accepts peers, passes on their messages, and notices their end.
//!
//! It never waits for a peer, so none can stall it. It waits for the GPU only to free legacy memory.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use gpu_sys::Origin;
use gpu_sys::sync::Deadline;
use rustix::event::{PollFd, PollFlags};

use crate::error::failed_to;
use crate::pacing::{SPIN, Waker, gpu_pause, spawn, wait_for};
use crate::wire::{Bound, Channel, Message, Refusal, Role, SocketFile};
use crate::{Config, ErrorKind, Result};

/// How many messages or new peers are taken in a row, before the other peers are served.
const MAX_BATCH: usize = 32;
/// How long to leave new peers waiting when this process has no descriptor for them.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Names a peer. A server never reuses one.
pub(crate) type PeerId = u64;

pub(crate) struct Peer {
    pub channel: Channel,
    /// The deadline for its `Hello`. `None` once that has come.
    greeting: Option<Deadline>,
}

pub(crate) type Peers = BTreeMap<PeerId, Peer>;

/// When a service next has something to do by itself.
#[derive(Clone, Copy, Default)]
pub(crate) struct NextWait {
    pub awaits_gpu: bool,
    pub alarm: Option<Duration>,
    /// Whether to disconnect all peers. This and `is_over` are set only by a service that is stopping.
    pub drops_peers: bool,
    pub is_over: bool,
}

pub(crate) trait Service: Send + 'static {
    /// An error is a breach of the protocol, which ends the connection.
    fn handle(&mut self, peer: PeerId, channel: &Channel, message: Message) -> Result<(), Refusal>;
    /// Called once for each peer that has greeted. Without a goodbye, its work may still be running.
    fn peer_left(&mut self, peer: PeerId, said_goodbye: bool);
    /// Does what is due. It follows every message and every wake.
    fn tick(&mut self, peers: &Peers, is_stopping: bool) -> NextWait;
}

/// Dropping it tells the thread to stop, and removes the socket's file.
pub(crate) struct Server {
    signals: Arc<Signals>,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
    _file: SocketFile,
}

pub(crate) struct Signals {
    pub waker: Waker,
    is_stopping: AtomicBool,
}

struct Loop<S> {
    service: S,
    hello: Message,
    config: Config,
    socket: Option<Bound>,
    accepts_from: Option<Deadline>,
    peers: Peers,
    admitted: PeerId,
}

impl Signals {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { waker: Waker::new()?, is_stopping: AtomicBool::new(false) }))
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }
}

impl Server {
    pub fn start(
        path: &Path,
        (device, config): (&gpu_sys::Device, Config),
        (role, id): (Role, u64),
        signals: Arc<Signals>,
        service: impl Service,
    ) -> Result<Self> {
        let ((socket, _file), hello) =
            (Bound::new(path, &config)?, Message::Hello { role, id, device: device.uuid() });
        let state = Loop {
            service,
            hello,
            config,
            socket: Some(socket),
            accepts_from: None,
            peers: Peers::new(),
            admitted: 0,
        };
        let theirs = signals.clone();
        let thread = Some(spawn("vramp-serve", move || state.run(&theirs))?);
        Ok(Self { signals, thread, origin: device.origin(), _file })
    }

    /// As a drop, and waits for the thread.
    pub fn stop(mut self) {
        let thread = self.thread.take_if(|_| !self.origin.is_forked());
        drop(self);
        if let Some(thread) = thread {
            let _ = thread.join();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.origin.is_forked() {
            return std::mem::forget(self.thread.take());
        }
        self.signals.is_stopping.store(true, SeqCst);
        self.signals.waker.wake();
    }
}

impl<S: Service> Loop<S> {
    fn run(mut self, signals: &Signals) {
        let mut last_event = Instant::now();
        loop {
            let quiet = last_event.elapsed();
            let waker = (quiet >= SPIN).then(|| signals.waker.arm());
            self.socket.take_if(|_| signals.is_stopping());
            let next = self.service.tick(&self.peers, self.socket.is_none());
            if next.drops_peers && !self.peers.is_empty() {
                while let Some(&id) = self.peers.keys().next() {
                    self.disconnect(id, None);
                }
                continue;
            }
            if next.is_over {
                return;
            }
            let timeout = match &waker {
                Some(_) => {
                    [next.awaits_gpu.then(|| gpu_pause(quiet)), next.alarm, self.next_deadline()]
                        .into_iter()
                        .flatten()
                        .min()
                }
                None => Some(Duration::ZERO),
            };
            if self.serve(waker, timeout) {
                last_event = Instant::now();
            } else if quiet < SPIN {
                std::thread::yield_now();
            }
        }
    }

    fn next_deadline(&self) -> Option<Duration> {
        let deadlines =
            self.peers.values().filter_map(|peer| peer.greeting).chain(self.accepts_from);
        deadlines.map(|deadline| deadline.left()).min()
    }

    /// Waits for the sockets and serves them. Says whether anything happened.
    fn serve(&mut self, waker: Option<PollFd<'_>>, timeout: Option<Duration>) -> bool {
        self.accepts_from.take_if(|deadline| deadline.has_passed());
        // A peer that does not read its answers is not read from, which bounds its backlog.
        let mut interests: Vec<_> =
            self.peers.values().flat_map(|it| it.channel.interests(it.channel.flush())).collect();
        let socket = self.socket.as_ref().filter(|_| self.accepts_from.is_none());
        interests
            .extend(socket.map(|socket| PollFd::from_borrowed_fd(socket.as_fd(), PollFlags::IN)));
        interests.extend(waker);
        let is_blind = !wait_for(&mut interests, timeout);

        let has_event = interests.iter().any(|interest| !interest.revents().is_empty());
        let has_newcomer =
            socket.is_some() && (is_blind || !interests[2 * self.peers.len()].revents().is_empty());
        let is_due = |(_, peer): &(&PeerId, &Peer), interests| {
            peer.channel.note(interests)
                || is_blind && peer.channel.flush()
                || peer.greeting.is_some_and(|it| it.has_passed())
        };
        let due: Vec<_> = self
            .peers
            .iter()
            .zip(interests.chunks(2))
            .filter(|(peer, it)| is_due(peer, it))
            .map(|((&id, _), _)| id)
            .collect();
        due.into_iter().for_each(|id| self.receive_from(id));
        if has_newcomer {
            self.admit_newcomers();
        }
        has_event
    }

    fn admit_newcomers(&mut self) {
        for _ in 0..MAX_BATCH {
            let channel = match self.socket.as_ref().map(Bound::accept) {
                Some(Ok(Some(channel))) => channel,
                Some(Err(error)) => {
                    tracing::warn!(%error, "a peer must wait");
                    return self.accepts_from = Some(Deadline::after(ACCEPT_PAUSE));
                }
                _ => return,
            };
            let refuse = |reason| channel.send(Message::Refused { request: 0, reason }, None);
            if !self.config.allows(channel.uid) {
                refuse(Refusal::AccessDenied);
            } else if !self.make_room_for(channel.pid) {
                refuse(Refusal::Busy);
            } else {
                self.admitted += 1;
                self.peers.insert(
                    self.admitted,
                    Peer { channel, greeting: Some(Deadline::after(self.config.timeout)) },
                );
                self.receive_from(self.admitted);
            }
        }
    }

    /// The oldest peer that has not greeted gives way, if that makes room. The last quarter of the places
    /// is kept for processes that have none, so that no one process can take them all.
    fn make_room_for(&mut self, process: i32) -> bool {
        let has_one = self.peers.values().any(|it| process != 0 && it.channel.pid == process);
        let most = self.config.max_peers - if has_one { self.config.max_peers / 4 } else { 0 };
        let silent = self.peers.iter().find(|(_, peer)| peer.greeting.is_some());
        if let Some((&id, _)) = silent.filter(|_| self.peers.len() == most) {
            self.disconnect(id, Some(Refusal::Busy));
        }
        self.peers.len() < most
    }

    fn receive_from(&mut self, id: PeerId) {
        for _ in 0..MAX_BATCH {
            let Some(peer) = self.peers.get_mut(&id) else { return };
            let outcome = match (peer.channel.receive(), self.hello) {
                (Ok(None), _) if peer.greeting.is_none_or(|it| !it.has_passed()) => return,
                (Ok(None), _) => return self.disconnect(id, None),
                (Err(error), _) if error.kind() == &ErrorKind::PeerGone => {
                    return self.disconnect(id, None);
                }
                // The refusal's frame carries our version, which a peer of another one can report.
                (Err(_), _) => Err(Refusal::Malformed),
                (Ok(Some((Message::Hello { role, .. }, _))), Message::Hello { role: ours, .. })
                    if peer.greeting.is_some() =>
                {
                    (role == ours).then_some(()).ok_or(Refusal::WrongService).map(|()| {
                        peer.greeting = None;
                        peer.channel.send(self.hello, None);
                    })
                }
                _ if peer.greeting.is_some() => Err(Refusal::Malformed),
                (Ok(Some((Message::Goodbye, _))), _) => {
                    self.peers.remove(&id);
                    return self.service.peer_left(id, true);
                }
                (Ok(Some((message, _))), _) => self.service.handle(id, &peer.channel, message),
            };
            if let Err(reason) = outcome {
                tracing::warn!(?reason, pid = peer.channel.pid, "a peer was dismissed");
                return self.disconnect(id, Some(reason));
            }
        }
    }

    fn disconnect(&mut self, id: PeerId, reason: Option<Refusal>) {
        let Some(peer) = self.peers.remove(&id) else { return };
        if let Some(reason) = reason {
            peer.channel.send(Message::Refused { request: 0, reason }, None);
        }
        if peer.greeting.is_none() {
            self.service.peer_left(id, false);
        }
    }
}

/// How many peers have greeted.
pub(crate) fn count(peers: &Peers) -> usize {
    peers.values().filter(|peer| peer.greeting.is_none()).count()
}

/// An id that no other service has.
pub(crate) fn random_id() -> Result<u64> {
    let mut id = [0; 8];
    rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())
        .map_err(failed_to("draw a number"))?;
    Ok(u64::from_ne_bytes(id))
}
