//! The calls that wait for another process, as futures that need no particular runtime.
//!
//! Each runs its blocking form on a thread of the crate `blocking`, within the same timeout. Where a call takes
//! something that cannot be had again, such as a message, its task outlives a dropped future, and the next call
//! takes the result.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use blocking::{Task, unblock};
use device_cache::{Buffer, Instance};
use gpu_sys::Device;
use gpu_sys::sync::Deadline;

use crate::error::check_not_forked;
use crate::{
    AllocationClient, Config, Connection, ErrorKind, Imported, Importer, Listener, MappedPages,
    Result, Ticket,
};

/// A receive holds its connection for no longer at a time, so that an abandoned one holds up no send.
const RECEIVE_SLICE: Duration = Duration::from_millis(10);

/// A value whose calls run one at a time, on other threads.
#[derive(Debug)]
struct Remote<T> {
    /// `None` once a call has consumed it.
    value: Arc<Mutex<Option<T>>>,
    device: Device,
}

impl<T: Send + 'static> Remote<T> {
    async fn make(
        device: &Device,
        make: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        check_not_forked(device)?;
        Ok(Self::of(unblock(make).await?, device))
    }

    fn of(value: T, device: &Device) -> Self {
        Self { value: Arc::new(Mutex::new(Some(value))), device: device.clone() }
    }

    fn start<R: Send + 'static>(
        &self,
        call: impl FnOnce(&mut T) -> Result<R> + Send + 'static,
    ) -> Result<Task<Result<R>>> {
        self.with_slot(|slot| call(slot.as_mut().ok_or(ErrorKind::Closed)?))
    }

    async fn finish(self, call: fn(T) -> Result<()>) -> Result<()> {
        self.with_slot(move |slot| slot.take().map_or(Ok(()), call))?.await
    }

    /// A forked child has none of the threads that would run it.
    fn with_slot<R: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Option<T>) -> R + Send + 'static,
    ) -> Result<Task<R>> {
        let value = check_not_forked(&self.device).map(|()| self.value.clone())?;
        Ok(unblock(move || call(&mut value.lock().unwrap_or_else(PoisonError::into_inner))))
    }
}

/// Awaits the task that an abandoned call has left in `slot`, or else a new one.
async fn resume<R>(
    slot: &mut Option<Task<Result<R>>>,
    start: impl FnOnce() -> Result<Task<Result<R>>>,
) -> Result<R> {
    let outcome = match slot {
        Some(task) => task.await,
        None => slot.insert(start()?).await,
    };
    *slot = None;
    outcome
}

/// An [`Importer`] for async code.
#[derive(Debug)]
pub struct AsyncImporter {
    opening: HashMap<Ticket, Option<Task<Result<Imported>>>>,
    importer: Remote<Importer>,
}

impl AsyncImporter {
    /// As [`Importer::connect`].
    pub async fn connect(path: impl AsRef<Path>, device: &Device, config: Config) -> Result<Self> {
        let (path, own) = (path.as_ref().to_owned(), device.clone());
        let importer = Remote::make(device, move || Importer::connect(path, &own, config)).await?;
        Ok(Self { opening: HashMap::new(), importer })
    }

    /// As [`Importer::open`]. If the future is dropped, the buffer is kept for another call with that ticket, until
    /// that is [abandoned](Self::abandon). It is then of the first call's instance.
    pub async fn open(&mut self, ticket: &Ticket, instance: &Instance) -> Result<Imported> {
        let (ticket, instance) = (*ticket, instance.clone());
        let start = || self.importer.start(move |it| it.open(&ticket, &instance));
        let outcome = resume(self.opening.entry(ticket).or_default(), start).await;
        self.abandon(&ticket);
        outcome
    }

    /// Releases what a dropped call has opened with this ticket.
    pub fn abandon(&mut self, ticket: &Ticket) {
        self.opening.remove(ticket);
    }

    /// As [`Importer::close`]. If the future is dropped, it closes as by a drop.
    pub async fn close(self) -> Result<()> {
        drop(self.opening);
        self.importer.finish(Importer::close).await
    }
}

/// An [`AllocationClient`] for async code.
#[derive(Debug)]
pub struct AsyncAllocationClient(Remote<AllocationClient>);

impl AsyncAllocationClient {
    /// As [`AllocationClient::connect`].
    pub async fn connect(path: impl AsRef<Path>, device: &Device, config: Config) -> Result<Self> {
        let (path, own) = (path.as_ref().to_owned(), device.clone());
        Remote::make(device, move || AllocationClient::connect(path, &own, config)).await.map(Self)
    }

    /// As [`AllocationClient::alloc`]. If the future is dropped, the service gets the memory back.
    pub async fn alloc(&self, instance: &Instance, len: usize) -> Result<Buffer> {
        let instance = instance.clone();
        self.0.start(move |it| it.alloc(&instance, len))?.await
    }

    /// As [`AllocationClient::close`].
    pub async fn close(self) -> Result<()> {
        self.0.finish(AllocationClient::close).await
    }
}

/// A [`Listener`] for async code, whose connections are on the stream of one instance.
#[derive(Debug)]
pub struct AsyncListener {
    accepting: Option<Task<Result<Connection>>>,
    listener: Remote<Listener>,
    instance: Instance,
    timeout: Duration,
}

impl AsyncListener {
    /// Takes over a listener.
    pub fn new(listener: Listener, instance: &Instance) -> Self {
        let (timeout, listener) =
            (listener.config.timeout, Remote::of(listener, instance.stream().device()));
        Self { accepting: None, listener, instance: instance.clone(), timeout }
    }

    /// As [`Listener::accept`]. If the future is dropped, the peer is kept for the next call.
    pub async fn accept(&mut self) -> Result<AsyncConnection> {
        let instance = self.instance.clone();
        let start = || self.listener.start(move |it| it.accept(&instance));
        let connection = resume(&mut self.accepting, start).await?;
        Ok(AsyncConnection::of(Remote::of(connection, &self.listener.device), self.timeout))
    }
}

/// A [`Connection`] for async code.
#[derive(Debug)]
pub struct AsyncConnection {
    sending: Option<Task<Result<()>>>,
    receiving: Option<Task<Result<Buffer>>>,
    connection: Remote<Connection>,
    timeout: Duration,
}

impl AsyncConnection {
    fn of(connection: Remote<Connection>, timeout: Duration) -> Self {
        Self { sending: None, receiving: None, connection, timeout }
    }

    /// As [`Connection::connect`].
    pub async fn connect(
        path: impl AsRef<Path>,
        instance: &Instance,
        config: Config,
    ) -> Result<Self> {
        let (path, own, timeout) = (path.as_ref().to_owned(), instance.clone(), config.timeout);
        let connect = move || Connection::connect(path, &own, config);
        Ok(Self::of(Remote::make(instance.stream().device(), connect).await?, timeout))
    }

    /// As [`Connection::establish`]. If the future is dropped, it can be called again.
    pub async fn establish(&mut self) -> Result<()> {
        self.connection.start(Connection::establish)?.await
    }

    /// As [`Connection::send`], after a [`flush`](Self::flush). Once that is over, the message is sent even if the
    /// future is dropped.
    pub async fn send(&mut self, message: Arc<Buffer>) -> Result<()> {
        self.flush().await?;
        resume(&mut self.sending, || self.connection.start(move |it| it.send(&message))).await
    }

    /// Gives the outcome of a send whose future was dropped, if there was one.
    pub async fn flush(&mut self) -> Result<()> {
        match self.sending {
            Some(_) => resume(&mut self.sending, || Err(ErrorKind::Closed.into())).await,
            None => Ok(()),
        }
    }

    /// Waits for a message, and gives it in a new buffer. If the future is dropped, the next call gives that message.
    pub async fn receive(&mut self) -> Result<Buffer> {
        let deadline = Deadline::after(self.timeout);
        loop {
            let start =
                || self.connection.start(|it| it.receive_by(Deadline::after(RECEIVE_SLICE)));
            match resume(&mut self.receiving, start).await {
                Err(error) if error.kind() == &ErrorKind::Timeout && !deadline.has_passed() => {}
                outcome => return outcome,
            }
        }
    }

    /// As [`Connection::destroy`], after a [`flush`](Self::flush).
    pub async fn destroy(mut self) -> Result<()> {
        self.flush().await?;
        self.connection.finish(Connection::destroy).await
    }
}

impl MappedPages {
    /// As [`open`](Self::open), but it waits on another thread. If the future is dropped, they are unmapped.
    pub async fn open_async(device: &Device, handle: &[u8], config: Config) -> Result<Self> {
        let (device, handle) =
            (check_not_forked(device).map(|()| device.clone())?, handle.to_vec());
        unblock(move || Self::open(&device, &handle, config)).await
    }
}
