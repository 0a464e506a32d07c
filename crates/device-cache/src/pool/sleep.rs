//! What the crate `gpu-sleep` needs of a pool, which it puts to sleep together with its graph pools.

use std::any::Any;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use gpu_sys::sync::SyncPoint;
use vramp_pages::PageTable;
use vramp_placement::policy::Backing;

use super::exchange::last_uses;
use super::{GroupMember, HostPages, Pool, Streams};
use crate::error::{ErrorKind, Result};
use crate::events::Event;

/// A page table of a pool or of one of its graph pools.
#[derive(Clone)]
pub struct TableRef(Arc<Pool>, Option<Arc<dyn GroupMember>>);

impl TableRef {
    /// Runs `body` on it, under its pool's lock.
    pub fn with<T>(&self, body: impl FnOnce(&mut PageTable) -> T) -> T {
        let Some(member) = &self.1 else { return body(&mut self.0.state().table) };
        let (mut body, mut result) = (Some(body), None);
        member.with_table(&mut |table| result = body.take().map(|body| body(table)));
        result.expect("a member calls it once")
    }

    /// Its pool's blocks and idle ranges, unless that is a graph pool which has been deleted.
    pub fn snapshot(&self) -> Option<vramp_snapshot::Pool> {
        match &self.1 {
            Some(member) => member.snapshot(&mut Streams::default()),
            None => Some(self.0.snapshot(&mut Streams::default())),
        }
    }
}

impl Pool {
    pub(crate) fn is_asleep(&self) -> bool {
        self.is_asleep.load(SeqCst)
    }

    /// An error while it sleeps.
    pub fn check_awake(&self) -> Result<()> {
        if self.is_asleep() { Err(self.asleep()) } else { Ok(()) }
    }

    /// Makes it and its graph pools refuse every request, and frees idle scratch, which would count as
    /// live. It is an error if they refuse already.
    pub fn refuse_requests(&self) -> Result<()> {
        if !self.state().pages().has_pages() {
            return Err(ErrorKind::Unsupported("only the strategy `paged` can sleep").into());
        }
        if self.swap_asleep(true) {
            return Err(self.asleep());
        }
        self.drop_idle_scratch();
        Ok(())
    }

    /// Undoes that.
    pub fn serve_requests(&self) {
        self.swap_asleep(false);
    }

    /// Returns all that the pools of its group can spare, as a shortage would.
    pub fn make_room_to_wake(&self) -> Result<()> {
        self.drop_idle_scratch_of_group();
        self.group.deferred_frees.wait_for(|_| true, self.deadline())?;
        Ok(self.trim_group(self.deadline(), HostPages::Keep)?)
    }

    /// Its table, and that of each graph pool that has pages and not segments.
    pub fn tables(self: &Arc<Self>) -> Vec<TableRef> {
        let members = self.members().into_iter().map(Some);
        let all = [None].into_iter().chain(members).map(|member| TableRef(self.clone(), member));
        all.filter(|table| table.with(|table| table.map().has_pages())).collect()
    }

    /// The work that may still use freed memory of it or its graph pools, on any device.
    pub fn freed_work(&self) -> Vec<SyncPoint> {
        let mut work = last_uses(&self.state().shards);
        work.extend(self.members().iter().flat_map(|member| member.freed_work()));
        work
    }

    /// Tells the trace that it has gone to sleep, or has woken.
    pub fn trace_sleep(&self, is_asleep: bool) {
        self.events.emit(if is_asleep { Event::Slept } else { Event::Woke });
    }

    pub(crate) fn add_keep_alive(&self, keep_alive: Weak<dyn Any + Send + Sync>) {
        self.keep_alives.push(keep_alive);
    }

    /// The `KeepAlive` of each buffer that has one, in it or its graph pools.
    pub(crate) fn all_keep_alives(&self) -> Vec<Arc<dyn Any + Send + Sync>> {
        let mut all = self.keep_alives.to_vec();
        all.extend(self.members().iter().flat_map(|member| member.keep_alives()));
        all
    }

    /// Says whether it was asleep. No request is being placed meanwhile.
    fn swap_asleep(&self, is_asleep: bool) -> bool {
        let state = self.state();
        state.shards.iter().for_each(|shard| shard.state.with(|it| it.is_asleep = is_asleep));
        let _no_poison = self.poisoning.write();
        self.is_asleep.swap(is_asleep, SeqCst)
    }

    fn asleep(&self) -> crate::error::Error {
        ErrorKind::Asleep(self.kind().to_string().into()).into()
    }
}

impl std::fmt::Debug for TableRef {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("TableRef").field(&self.0).finish()
    }
}
