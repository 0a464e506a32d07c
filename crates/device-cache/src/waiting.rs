//! An allocation that waits for memory, and not on the caller's thread.

use std::time::{Duration, Instant};

use gpu_sys::sync::Alarm;

use crate::buffer::Buffer;
use crate::error::Result;
use crate::instance::Instance;
use crate::request::{ALIGNMENT, BlockRequest, MayBlock};
use crate::spill_scope::SpillScope;

/// Nothing signals a free, which must stay cheap, or the memory that other programs give back.
const FIRST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

impl Instance {
    /// As [`alloc`](Self::alloc), but where that would refuse or spill, it waits until others have freed enough.
    /// Only a request that is longer than the limit or the device is refused. The driver and other programs hold part of
    /// the device, so a somewhat shorter one may wait for ever.
    ///
    /// It works under any runtime. What may block runs on another thread, and so does the
    /// [callback](crate::Config::on_pressure). Waiters are served in no order, and there is no timeout but the
    /// caller's. If the future is dropped, any memory that it has got returns to the cache.
    #[track_caller]
    pub fn alloc_async(&self, len: usize) -> impl Future<Output = Result<Buffer>> + Send + use<> {
        let request = self.lease().pool.request(self.stream(), len, ALIGNMENT, MayBlock::Yes);
        let (instance, caller) = (self.clone(), request.map(|it| (it.shape, it.location, it.site)));
        async move {
            let ((shape, location, site), mut pause) = (caller?, FIRST_PAUSE);
            if let Some(buffer) =
                gpu_sys::lock::CurrentThread::with(|it| instance.alloc_if_hit(it, len))
            {
                return Ok(buffer);
            }
            loop {
                let (instance, site) = (instance.clone(), site.clone());
                let attempt = move || {
                    let could_fit = len as u64 <= instance.lease().pool.capacity();
                    let spill_scope =
                        if could_fit { SpillScope::NotYet } else { SpillScope::Never };
                    let (stream, traced_len, may_block) = (instance.stream(), len, MayBlock::Yes);
                    let request = BlockRequest {
                        stream,
                        len,
                        traced_len,
                        shape,
                        location,
                        site,
                        may_block,
                        spill_scope,
                    };
                    match instance.alloc_from_cache(&request) {
                        Err(error) if could_fit && error.is_out_of_memory() => Ok(None),
                        outcome => outcome.map(Some),
                    }
                };
                if let Some(buffer) = blocking::unblock(attempt).await? {
                    return Ok(buffer);
                }
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(2 * pause);
            }
        }
    }
}

async fn sleep(time: Duration) {
    let (end, mut alarm) = (Instant::now() + time, Alarm::UNSET);
    std::future::poll_fn(|context| {
        if Instant::now() >= end {
            return std::task::Poll::Ready(());
        }
        alarm.set(context.waker(), move || Instant::now() >= end);
        std::task::Poll::Pending
    })
    .await
}
