//! Polling, waiting for and awaiting copies.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use gpu_sys::sim::{self, Fault, Progress};
use numa_host::{Completion, Config, Result};

use crate::rig::{Rig, download, filled, hold, upload};

on_both_backends![a_completion_is_polled_and_waited_for];

const LONG: Duration = Duration::from_secs(20);

struct Bell(Sender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.send(()).unwrap();
    }
}

fn poll(completion: &mut Completion) -> (Poll<Result<()>>, Receiver<()>) {
    let (bell, rings) = channel();
    let waker = Waker::from(Arc::new(Bell(bell)));
    (Pin::new(completion).poll(&mut Context::from_waker(&waker)), rings)
}

fn a_completion_is_polled_and_waited_for(rig: &Rig) {
    let (cache, [stream], src) = (rig.cache(Config::new()), rig.streams(), rig.on_device(4, 7));
    let (mut buffer, gate) = (filled(&cache, 4, 0), hold(&stream));
    let of_copy = download(&mut buffer, &stream, src);
    let of_buffer = buffer.completion().unwrap();
    assert_eq!((of_copy.is_done(), of_buffer.is_done()), (Ok(false), Ok(false)));
    assert_eq!(of_copy.wait_timeout(Duration::from_millis(5)), Ok(false));
    gate.open();
    of_buffer.wait().unwrap();
    assert_eq!((of_copy.is_done(), unsafe { *buffer.as_ptr() }), (Ok(true), 7));
}

fn the_latest_waker_is_woken(rig: &Rig) {
    let (cache, [stream], dst) = (rig.cache(Config::new()), rig.streams(), rig.on_device(4, 0));
    for _ in 0..3 {
        let gate = hold(&stream);
        let [mut awaited, mut cancelled] =
            [(); 2].map(|()| upload(&filled(&cache, 4, 0), &stream, dst));
        let [(first, _), (second, rings)] = [(); 2].map(|()| poll(&mut awaited));
        assert!(first.is_pending() && second.is_pending() && poll(&mut cancelled).0.is_pending());
        drop(cancelled);
        assert!(rings.recv_timeout(Duration::from_millis(10)).is_err());
        gate.open();
        rings.recv_timeout(LONG).unwrap();
        assert_eq!(poll(&mut awaited).0, Poll::Ready(Ok(())));
    }
}

#[test]
fn the_latest_waker_is_woken_on_the_simulator() {
    the_latest_waker_is_woken(&Rig::sim_with(sim::Config::new().progress(Progress::Lag(0))));
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn the_latest_waker_is_woken_on_a_gpu() {
    the_latest_waker_is_woken(&Rig::cuda());
}

#[test]
fn a_lost_device_wakes_the_task_with_an_error() {
    let rig = Rig::sim();
    let (cache, [stream], dst) = (rig.cache(Config::new()), rig.streams(), rig.on_device(4, 0));
    // The simulator runs work that is awaited, so the copy could otherwise finish before the fault.
    let gate = hold(&stream);
    let mut completion = upload(&filled(&cache, 4, 0), &stream, dst);
    let (_, rings) = poll(&mut completion);
    assert!(rings.recv_timeout(Duration::from_millis(10)).is_err());
    rig.simulator().inject(Fault::after(0).with(gpu_sys::ErrorKind::DeviceLost).lasting());
    rings.recv_timeout(LONG).unwrap();
    assert!(matches!(poll(&mut completion).0, Poll::Ready(Err(_))));
    rig.simulator().clear_faults();
    gate.open();
}

#[test]
fn a_forgotten_completion_leaves_the_buffer_protected() {
    let device = sim::Simulator::new().driver().device(0).unwrap();
    let (stream, memory) = (device.new_stream().unwrap(), device.alloc(4).unwrap());
    let mut buffer = filled(&numa_host::PinnedCache::new(&device).unwrap(), 4, 1);
    std::mem::forget(download(&mut buffer, &stream, memory.ptr()));
    assert_eq!(buffer.read().unwrap().to_vec(), [0; 4]);
}
