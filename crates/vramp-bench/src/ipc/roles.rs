//! The two sides of a hand-off, and running either in a process of its own.

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use clap::ValueEnum;
use device_cache::{Buffer, DeviceCache, Instance};
use gpu_sys::Device;
use ipc_memory::{Config, Importer, SharedPool, Ticket};
use serde::{Deserialize, Serialize};

use crate::args::{Args, Role};

/// The length of a buffer, and how many may be under way.
pub const WORDS: usize = 64 << 10;
pub const WINDOW: usize = 128;
/// In place of a ticket: the consumer is to report its `Counts`.
pub const REPORT: [u8; Ticket::LEN] = [0; Ticket::LEN];
const SOCKET: &str = "pool";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Counts {
    pub wrong_words: i64,
    pub descriptors: i64,
    pub mappings_made: i64,
}

pub struct Producer {
    pub pool: SharedPool,
    instance: Instance,
}

pub struct Consumer {
    importer: Importer,
    instance: Instance,
    counter: Buffer,
    opened: u32,
}

fn checksum(index: u32) -> u32 {
    (index + 1).wrapping_mul(0x9e37_79b9)
}

fn new_instance(device: &Device) -> Result<Instance> {
    Ok(DeviceCache::with_config(device, device_cache::Config::new())?.new_instance()?)
}

pub fn descriptors() -> Result<i64> {
    Ok(std::fs::read_dir("/proc/self/fd")?.count() as i64)
}

impl Producer {
    pub fn new(device: &Device, folder: &Path) -> Result<Self> {
        let pool =
            SharedPool::bind(folder.join(SOCKET), device, Config::new().limit(4 * WORDS * WINDOW))?;
        Ok(Self { pool, instance: new_instance(device)? })
    }

    pub fn ticket(&self, index: u32) -> Result<[u8; Ticket::LEN]> {
        let buffer = self.pool.alloc(&self.instance, 4 * WORDS)?;
        // SAFETY: the words are the buffer's, and this is its stream.
        unsafe { self.instance.stream().fill_words(buffer.ptr(), WORDS, checksum(index)) }?;
        Ok(self.pool.share(buffer)?.ticket()?.to_bytes())
    }
}

impl Consumer {
    pub fn new(device: &Device, folder: &Path) -> Result<Self> {
        let instance = new_instance(device)?;
        let (importer, mut counter) =
            (Importer::connect(folder.join(SOCKET), device, Config::new())?, instance.alloc(8)?);
        counter.fill(0)?;
        Ok(Self { importer, instance, counter, opened: 0 })
    }

    pub fn check(&mut self, ticket: &[u8]) -> ipc_memory::Result<()> {
        let buffer = self.importer.open(&Ticket::from_bytes(ticket)?, &self.instance)?;
        let (stream, value) = (self.instance.stream(), checksum(self.opened));
        self.opened += 1;
        // SAFETY: both buffers are of this stream, and the imported one is only read.
        Ok(unsafe { stream.count_unequal_words(buffer.ptr(), WORDS, value, self.counter.ptr()) }?)
    }

    pub fn counts(&self) -> Result<Counts> {
        let mut wrong = [0; 8];
        self.counter.download(0, &mut wrong)?;
        let mappings_made = self.importer.segments_mapped() as i64;
        Ok(Counts {
            wrong_words: i64::from_le_bytes(wrong),
            descriptors: descriptors()?,
            mappings_made,
        })
    }
}

impl Role {
    /// Starts a process that plays it, with its socket in `folder`.
    pub fn start(self, args: &Args, folder: &Path) -> Result<Child> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([
            "--suite",
            "ipc",
            "--ipc-role",
            self.to_possible_value().context("no such role")?.get_name(),
        ]);
        command.args(args.simulated.then_some("--simulated")).current_dir(folder);
        Ok(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?)
    }

    pub fn play(self, device: &Device) -> Result<()> {
        let (mut input, mut output) = (std::io::stdin().lock(), std::io::stdout().lock());
        match self {
            Self::Producer => {
                let producer = Producer::new(device, ".".as_ref())?;
                (0..).try_for_each(|index| {
                    Ok(output.write_all(&producer.ticket(index)?).and_then(|()| output.flush())?)
                })
            }
            Self::Consumer => {
                let (mut consumer, mut ticket) = (Consumer::new(device, ".".as_ref())?, REPORT);
                while input.read_exact(&mut ticket).is_ok() {
                    match ticket {
                        REPORT => {
                            writeln!(output, "{}", serde_json::to_string(&consumer.counts()?)?)?
                        }
                        ticket => consumer.check(&ticket)?,
                    }
                }
                Ok(consumer.importer.close()?)
            }
        }
    }
}

/// Asks a consumer's process for its counts, which waits for all its work.
pub fn report_of(consumer: &mut Child) -> Result<Counts> {
    consumer.stdin.as_mut().context("no pipe")?.write_all(&REPORT)?;
    let answers =
        serde_json::Deserializer::from_reader(consumer.stdout.as_mut().context("no pipe")?);
    Ok(answers.into_iter().next().context("the consumer has died")??)
}
