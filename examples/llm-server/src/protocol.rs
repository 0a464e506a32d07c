//! The lines of JSON that the server reads and writes, and its settings.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, clap::Args)]
pub struct Settings {
    /// The file that `make-model` has written
    pub model: PathBuf,
    /// How many conversations decode at once
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=256))]
    pub slots: u16,
    /// The most tokens of a conversation
    #[arg(long, default_value_t = 4096, value_parser = clap::value_parser!(u32).range(2..=1 << 20))]
    pub context: u32,
    /// After so long without a request, the KV caches leave the GPU
    #[arg(long, default_value_t = 10_000)]
    pub idle_ms: u64,
}

/// Asks for `count` tokens after `prompt`. The server keeps the KV cache of a session's last answer, if it has room.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Request {
    pub session: usize,
    pub prompt: Vec<u32>,
    pub count: usize,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// The weights are loaded.
    Ready {},
    /// The prompt, and the tokens that follow it.
    Answer {
        session: usize,
        tokens: Vec<u32>,
    },
    Error {
        session: Option<usize>,
        message: String,
    },
    /// It comes each time that the server has fallen asleep, and at its end.
    Metrics {
        counts: Counts,
        memory: serde_json::Value,
    },
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Counts {
    pub generated_tokens: usize,
    /// The tokens of prompts whose keys and values were there already.
    pub cached_tokens: usize,
    pub evictions: usize,
    pub sleeps: usize,
}

impl Reply {
    pub fn print(&self) -> anyhow::Result<()> {
        use std::io::Write;
        Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(self)?)?)
    }
}
