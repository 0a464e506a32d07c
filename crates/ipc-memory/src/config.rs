//! The settings of pools, services, clients and connections.

use std::time::Duration;

/// What a [`SharedPool`](crate::SharedPool) is made of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// Mapped pages, which travel as file descriptors.
    #[default]
    Pages,
    /// Plain memory, which travels as legacy handles that any CUDA program can open. It is freed
    /// only when the device is idle, and CUDA promises nothing about it once its exporter is gone.
    Legacy,
}

/// Settings for everything in this crate. Each says where it applies.
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) other_users: Vec<u32>,
    pub(crate) timeout: Duration,
    pub(crate) max_peers: usize,
    pub(crate) limit: usize,
    pub(crate) quota: Option<usize>,
    pub(crate) backing: Backing,
    pub(crate) segment_size: usize,
    pub(crate) ticket_lifetime: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            other_users: Vec::new(),
            timeout: Duration::from_secs(30),
            max_peers: 64,
            limit: usize::MAX,
            quota: None,
            backing: Backing::default(),
            segment_size: 32 << 20,
            ticket_lifetime: Duration::from_secs(60),
        }
    }

    /// Also talk to processes of this user. By default both sides insist on their own.
    pub fn allow_user(mut self, uid: u32) -> Self {
        self.other_users.push(uid);
        self
    }

    /// The longest of each wait for a peer, the GPU or memory, and of a service's wait for a
    /// new peer's greeting. The default is 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How many peers a pool or a service serves at once. The default is 64.
    pub fn max_peers(self, max_peers: usize) -> Self {
        Self { max_peers, ..self }
    }

    /// The most bytes that a pool or a service holds. By default the device is the limit.
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// The most bytes that a service gives one process, over all its connections. The default is a
    /// quarter of the device.
    pub fn quota(self, bytes: usize) -> Self {
        Self { quota: Some(bytes), ..self }
    }

    /// What a pool is made of. An importer opens legacy memory only if it has this setting too.
    pub fn backing(self, backing: Backing) -> Self {
        Self { backing, ..self }
    }

    /// The least that a pool grows by, and so what a consumer maps at a time. For a connection, the
    /// longest message that it can receive. The default is 32 MiB.
    pub fn segment_size(self, segment_size: usize) -> Self {
        Self { segment_size, ..self }
    }

    /// How long a pool's ticket that nobody has opened stays valid. The default is a minute.
    pub fn ticket_lifetime(self, ticket_lifetime: Duration) -> Self {
        Self { ticket_lifetime, ..self }
    }

    pub(crate) fn allows(&self, uid: u32) -> bool {
        uid == rustix::process::geteuid().as_raw() || self.other_users.contains(&uid)
    }
}
