//! Two threads, with a stream each, make slices of many sizes and hand some to each other.
//!
//! A slice is read just before it is dropped, some rounds after it was written. So memory that is
//! reused too soon, or given out twice, changes the checksums.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg,
};
use rust_programs::{Numbers, Result, checksum, timed};

const WARM_UP_BATCHES: usize = 2;
const BATCHES: usize = 20;
/// Rounds in a batch. The host waits for the GPU once a batch.
const ROUNDS: usize = 256;
/// Slices that a thread keeps alive.
const KEPT: usize = 24;
/// Words that the slices are summed into.
const SUMS: usize = 4096;

type Slice = CudaSlice<u32>;

struct Worker {
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
    numbers: Numbers,
    kept: Vec<Slice>,
    to_other: Sender<Slice>,
    from_other: Receiver<Slice>,
    checksum: u64,
}

impl Worker {
    fn new(
        context: &Arc<CudaContext>,
        kernel: &CudaFunction,
        seed: u64,
        to_other: Sender<Slice>,
        from_other: Receiver<Slice>,
    ) -> Result<Self> {
        Ok(Self {
            stream: context.new_stream()?,
            kernel: kernel.clone(),
            numbers: Numbers::new(seed),
            kept: Vec::new(),
            to_other,
            from_other,
            checksum: seed,
        })
    }

    /// A length from 1 to `2^bits`, with each power of two about as likely as another.
    fn length(&mut self, bits: usize) -> usize {
        let least = 1 << self.numbers.below(bits);
        least + self.numbers.below(least + 1)
    }

    fn mix(&mut self, to: &mut Slice, from: &Slice) -> Result<()> {
        let (to_len, from_len) = (to.len() as u32, from.len() as u32);
        let salt = self.numbers.word();
        let mut launch = self.stream.launch_builder(&self.kernel);
        launch.arg(to).arg(&to_len).arg(from).arg(&from_len).arg(&salt);
        // SAFETY: these are the kernel's parameters, and it stays within both lengths.
        unsafe { launch.launch(LaunchConfig::for_num_elems(to_len.max(from_len))) }?;
        Ok(())
    }

    fn round(&mut self, sums: &mut Slice, trade: bool) -> Result<()> {
        let words: Vec<u32> = (0..self.length(10)).map(|_| self.numbers.word()).collect();
        let input = self.stream.clone_htod(&words)?;
        let len = self.length(21);
        let mut slice = self.stream.alloc_zeros(len)?;
        self.mix(&mut slice, &input)?;

        if trade {
            // cudarc orders the two streams by events, and frees on the stream that allocated.
            self.to_other.send(slice).map_err(|_| "the other thread has stopped")?;
            slice = self.from_other.recv()?;
        }
        self.kept.push(slice);
        if self.kept.len() > KEPT {
            let old = self.kept.swap_remove(self.numbers.below(KEPT));
            self.mix(sums, &old)?;
        }
        Ok(())
    }

    fn batch(&mut self) -> Result<()> {
        let context = self.stream.context().clone();
        // SAFETY: it is filled before it is read.
        let mut upload = unsafe { context.alloc_pinned::<u32>(self.length(18)) }?;
        upload.as_mut_slice()?.fill_with(|| self.numbers.word());
        self.kept.push(self.stream.clone_htod(&upload)?);

        let mut sums = self.stream.alloc_zeros(SUMS)?;
        for round in 0..ROUNDS {
            self.round(&mut sums, round % 8 == 0)?;
        }
        for slice in std::mem::take(&mut self.kept) {
            self.mix(&mut sums, &slice)?;
        }

        // SAFETY: the copy fills it before it is read.
        let mut download = unsafe { context.alloc_pinned_with_flags::<u32>(SUMS, 0) }?;
        self.stream.memcpy_dtoh(&sums, &mut download)?;
        self.checksum = checksum(self.checksum, download.as_slice()?.iter().copied());
        Ok(())
    }
}

/// Runs each worker on a thread of its own. One that fails is dropped, which stops the other.
fn run(workers: [Worker; 2], batches: usize) -> Result<[Worker; 2]> {
    let threads = workers.map(|mut worker| {
        thread::spawn(move || -> Result<Worker> {
            worker.stream.context().bind_to_thread()?;
            (0..batches).try_for_each(|_| worker.batch())?;
            Ok(worker)
        })
    });
    match threads.map(|thread| thread.join().expect("a worker panicked")) {
        [Ok(first), Ok(second)] => Ok([first, second]),
        [first, second] => Err(format!("{:?}", [first.err(), second.err()]).into()),
    }
}

fn print(stage: &str, workers: &[Worker; 2]) {
    for (index, worker) in workers.iter().enumerate() {
        println!("{stage}, thread {index}: {:016x}", worker.checksum);
    }
}

fn main() -> Result<()> {
    let context = CudaContext::new(0)?;
    let kernel = context.load_module(include_str!("mix.ptx").into())?.load_function("mix")?;
    let (to_first, from_second) = channel();
    let (to_second, from_first) = channel();
    let workers = [
        Worker::new(&context, &kernel, 1, to_second, from_second)?,
        Worker::new(&context, &kernel, 2, to_first, from_first)?,
    ];

    let workers = run(workers, WARM_UP_BATCHES)?;
    print("warm-up", &workers);
    let workers = timed(|| run(workers, BATCHES))?;
    print("main loop", &workers);

    // cudarc keeps an error from a drop until the next call.
    drop(workers);
    Ok(context.synchronize()?)
}
