//! Giving requests their slots, evicting idle ones' KV caches, and sleeping.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::{JoinSet, block_in_place};

use crate::protocol::{Counts, Reply, Request, Settings};

/// One request, as a decoder sees it.
pub struct Job {
    pub prompt: Vec<u32>,
    /// How many of the prompt's first tokens the KV cache has. It is less than all.
    pub cached: usize,
    /// The length of the prompt and the answer.
    pub total: usize,
}

pub type Tokens = Pin<Box<dyn Future<Output = Result<Vec<u32>>> + Send>>;

/// What decodes one conversation at a time. Its calls may block.
pub trait Decode: Send + 'static {
    /// Queues the work, and gives all `total` tokens once that has finished.
    fn start(&mut self, job: &Job) -> Result<Tokens>;

    /// Gives up its KV cache, and says whether that has freed anything.
    fn evict(&mut self) -> bool;

    /// Leaves the GPU until the next job.
    fn sleep(&mut self) -> Result<()>;

    fn is_out_of_memory(error: &anyhow::Error) -> bool;
}

struct Slot<D> {
    decoder: D,
    /// The tokens whose keys and values it has.
    cached: Vec<u32>,
}

pub struct Server<D> {
    slots: Vec<tokio::sync::Mutex<Slot<D>>>,
    settings: Settings,
    vocabulary: usize,
    /// Requests share it. One that has found no memory takes it alone, when the others have finished.
    turn: tokio::sync::RwLock<()>,
    counts: Mutex<Counts>,
}

impl<D: Decode> Server<D> {
    pub fn new(decoders: Vec<D>, settings: Settings, vocabulary: usize) -> Arc<Self> {
        let slots = decoders.into_iter().map(|decoder| Slot { decoder, cached: Vec::new() }.into());
        let (turn, counts) = Default::default();
        Arc::new(Self { slots: slots.collect(), settings, vocabulary, turn, counts })
    }

    /// Answers the lines of the standard input until it ends. `memory` gives that part of the metrics.
    pub async fn run(self: &Arc<Self>, memory: impl Fn() -> serde_json::Value) -> Result<()> {
        let (mut lines, mut tasks) = (BufReader::new(tokio::io::stdin()).lines(), JoinSet::new());
        let print_metrics =
            || Reply::Metrics { counts: self.count(|it| *it), memory: memory() }.print();
        let (idle_time, mut may_sleep) = (Duration::from_millis(self.settings.idle_ms), false);
        Reply::Ready {}.print()?;
        loop {
            tokio::select! {
                line = lines.next_line() => match line? {
                    Some(line) if line.trim().is_empty() => {}
                    Some(line) => {
                        tasks.spawn(self.clone().answer(line));
                        may_sleep = true;
                    }
                    None => break,
                },
                Some(answered) = tasks.join_next() => answered??,
                () = tokio::time::sleep(idle_time), if may_sleep && tasks.is_empty() => {
                    for slot in &self.slots {
                        let decoder = &mut slot.lock().await.decoder;
                        block_in_place(|| decoder.sleep())?;
                    }
                    self.count(|it| it.sleeps += 1);
                    may_sleep = false;
                    print_metrics()?;
                }
            }
        }
        tasks.join_all().await.into_iter().try_for_each(|answered| answered)?;
        print_metrics()
    }

    /// Evicts the KV cache of a slot that has no request, and says whether there was one. Any thread may call it.
    pub fn evict_one(&self) -> bool {
        let mut idle = self.slots.iter().filter_map(|slot| slot.try_lock().ok());
        idle.any(|mut slot| {
            let has_freed = slot.decoder.evict();
            if has_freed {
                slot.cached.clear();
                self.count(|it| it.evictions += 1);
            }
            has_freed
        })
    }

    async fn answer(self: Arc<Self>, line: String) -> Result<()> {
        let failure =
            |session, error: anyhow::Error| Reply::Error { session, message: format!("{error:#}") };
        match serde_json::from_str::<Request>(&line) {
            Ok(request @ Request { session, .. }) => match self.generate(request).await {
                Ok(tokens) => Reply::Answer { session, tokens },
                Err(error) => failure(Some(session), error),
            },
            Err(error) => failure(None, error.into()),
        }
        .print()
    }

    async fn generate(&self, Request { session, prompt, count }: Request) -> Result<Vec<u32>> {
        let (total, context) = (prompt.len().saturating_add(count), self.settings.context as usize);
        ensure!(!prompt.is_empty(), "the prompt is empty");
        ensure!(
            total <= context,
            "the prompt and the answer exceed the context of {context} tokens"
        );
        ensure!(
            prompt.iter().all(|&it| (it as usize) < self.vocabulary),
            "a token is not in the vocabulary"
        );

        let slot = &self.slots[session % self.slots.len()];
        let mut job = Job { prompt, cached: 0, total };
        let lacks_memory = |outcome: &Result<_>| outcome.as_ref().is_err_and(D::is_out_of_memory);
        let beside_others = self.turn.read().await;
        let outcome = self.decode(slot, &mut job).await;
        drop(beside_others);
        if !lacks_memory(&outcome) {
            return outcome;
        }
        // Now every KV cache can be evicted, so a refusal with none left is final.
        let _alone = self.turn.write().await;
        loop {
            let outcome = self.decode(slot, &mut job).await;
            if !(lacks_memory(&outcome) && self.evict_one()) {
                return outcome;
            }
        }
    }

    async fn decode(&self, slot: &tokio::sync::Mutex<Slot<D>>, job: &mut Job) -> Result<Vec<u32>> {
        let mut slot = slot.lock().await;
        let asked = &job.prompt[..job.prompt.len() - 1];
        job.cached = asked.iter().zip(&slot.cached).take_while(|(new, old)| new == old).count();
        slot.cached.truncate(job.cached);
        let tokens = block_in_place(|| slot.decoder.start(job))?.await?;
        slot.cached = tokens[..job.total - 1].to_vec();
        self.count(|it| {
            it.generated_tokens += job.total - job.prompt.len();
            it.cached_tokens += job.cached;
        });
        Ok(tokens)
    }

    fn count<T>(&self, body: impl FnOnce(&mut Counts) -> T) -> T {
        body(&mut self.counts.lock().expect("counting does not panic"))
    }
}
