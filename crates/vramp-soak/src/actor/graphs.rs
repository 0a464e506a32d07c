//! Graphs that copy an input to an output by way of scratch.

use device_cache::Buffer;
use graph_pool::{Graph, persistent};

use super::{Actor, take};
use crate::refusal::Result;
use crate::site::{CheckedStream, Item};

pub struct Program {
    graph: Graph,
    input: Buffer,
    output: Item,
}

impl Actor<'_> {
    /// It captures streams of its own, since other threads queue work on the usual ones.
    pub fn capture(&mut self, checked: &CheckedStream) -> Result {
        drop(take(&mut self.random, &mut self.programs, 2));
        let origin = self.site.new_stream(&mut self.random)?;
        let (side, len) = (self.site.new_stream(&mut self.random)?.instance, self.len());
        let input = checked.instance.alloc(len)?;
        let capture = self.graph_pool.capture_in_mode(&origin.instance, self.capture_mode)?;
        let mut scratch = origin.instance.alloc(len)?;
        scratch.copy_from(&input)?;
        side.wait_for(&origin.instance)?;
        for _ in 0..self.random.u8(..4) {
            let on = if self.random.bool() { &side } else { &origin.instance };
            let mut next = on.alloc(len)?;
            on.alloc(self.len())?.fill(0)?;
            next.copy_from(&scratch)?;
            scratch = next;
            // The cache goes on working beside the capture.
            self.alloc_or_free(checked)?;
        }
        let mut buffer = persistent(|| origin.instance.alloc(len))?;
        buffer.copy_from(&scratch)?;
        origin.instance.wait_for(&side)?;
        if self.random.u8(..8) > 0 {
            let output = Item { buffer, checked: origin, value: 0 };
            self.programs.push(Program { graph: capture.finish()?, input, output });
        }
        Ok(())
    }

    pub fn launch(&mut self, checked: &CheckedStream) -> Result {
        let Some(mut program) = take(&mut self.random, &mut self.programs, 0) else {
            return Ok(());
        };
        program.output.value = self.value();
        program.input.fill(program.output.value)?;
        program.graph.launch(&checked.instance)?;
        self.check(&program.output)?;
        self.tally.launches += 1;
        // Now and then it is dropped in flight.
        self.programs.extend((self.random.u8(..10) > 0).then_some(program));
        Ok(())
    }
}
