//! Runs the server as its users do, short of memory, and compares its answers with the CPU's.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use half::bf16;

use crate::math::reference_logits;
use crate::model::{HEADER_BYTES, Shape};
use crate::protocol::{Reply, Request};

const SHAPE: Shape = Shape { vocabulary: 200, width: 256, layers: 2 };
const SESSIONS: usize = 4;
/// Each slot has a page for its tokens and one for its graph. That leaves two for the four KV caches.
const LIMIT: &str = "limit:20MiB";
/// The two sum in another order, so a token that is nearly the best may be chosen.
const TOLERANCE: f32 = 0.02;

/// `serve` is the command up to the server's own arguments.
pub fn run(mut serve: Command) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model");
    SHAPE.write_random(&path)?;
    let weights: Vec<bf16> =
        bytemuck::pod_collect_to_vec(&std::fs::read(&path)?[HEADER_BYTES as usize..]);
    serve.arg(&path).args(["--idle-ms", "500", "--context", "20000"]).env("VRAMP_CONF", LIMIT);
    let mut server = serve.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut input = server.stdin.take().context("it has no input")?;
    let mut lines = BufReader::new(server.stdout.take().context("it has no output")?).lines();
    let mut next = || {
        anyhow::Ok(serde_json::from_str::<Reply>(&lines.next().context("the server has ended")??)?)
    };
    ensure!(matches!(next()?, Reply::Ready {}), "the server has not said that it is ready");

    let mut talks = Vec::from_iter((0..SESSIONS as u32).map(|it| vec![it, 7, 3 * it + 1]));
    // All at once, again after a sleep, and then one whose KV cache must have survived the next sleep.
    for sessions in [0..SESSIONS, 0..SESSIONS, 0..1, 0..1] {
        for session in sessions.clone() {
            writeln!(
                input,
                "{}",
                serde_json::to_string(&Request {
                    session,
                    prompt: talks[session].clone(),
                    count: 5
                })?
            )?;
        }
        for _ in sessions {
            let reply = next()?;
            let Reply::Answer { session, tokens } = reply else {
                bail!("it has answered {reply:?}")
            };
            compare(&weights, &talks[session], &tokens)
                .with_context(|| format!("session {session} has {tokens:?}"))?;
            talks[session] = [tokens, vec![session as u32]].concat();
        }
        let Reply::Metrics { memory, .. } = next()? else { bail!("the server has not slept") };
        ensure!(memory["reserved_bytes"] == 0, "asleep, it holds memory: {memory}");
    }
    for bad in [
        "{",
        r#"{"session":0,"prompt":[200],"count":1}"#,
        r#"{"session":0,"prompt":[1],"count":20000}"#,
        r#"{"session":1,"prompt":[1],"count":19000}"#,
    ] {
        writeln!(input, "{bad}")?;
        ensure!(matches!(next()?, Reply::Error { .. }), "it has accepted {bad}");
    }
    drop(input);
    let Reply::Metrics { counts, .. } = next()? else { bail!("the server has given no metrics") };
    ensure!(server.wait()?.success(), "the server has failed");
    ensure!(
        counts.evictions >= 2 && counts.cached_tokens > 0 && counts.sleeps >= 4,
        "too little has happened: {counts:?}"
    );
    println!("all answers agree with the CPU's: {counts:?}");
    Ok(())
}

fn compare(weights: &[bf16], prompt: &[u32], tokens: &[u32]) -> Result<()> {
    ensure!(
        tokens.starts_with(prompt) && tokens.len() == prompt.len() + 5,
        "the prompt or the length is wrong"
    );
    let logits = reference_logits(SHAPE, weights, tokens);
    for position in prompt.len()..tokens.len() {
        let logits = &logits[position - 1];
        let gap =
            logits.iter().copied().fold(f32::MIN, f32::max) - logits[tokens[position] as usize];
        ensure!(gap <= TOLERANCE, "at {position} the CPU finds a token that is better by {gap}");
    }
    Ok(())
}
