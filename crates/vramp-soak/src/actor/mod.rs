//! One thread's share of a world on one device, and its choice of the next operation.

mod buffers;
mod graphs;
mod pinned;
mod sharing;
mod sleep;

use std::time::Duration;

use fastrand::Rng;
use graph_pool::{CaptureMode, GraphPool};

use crate::refusal::Result;
use crate::site::{CheckedStream, Item, Site, pick};
use crate::tally::Tally;
use graphs::Program;
use pinned::Download;
use sharing::Peer;
use sleep::Napper;

pub struct Actor<'a> {
    pub site: &'a Site,
    pub random: Rng,
    pub streams: [CheckedStream; 3],
    pub items: Vec<Item>,
    pub downloads: Vec<Download>,
    pub graph_pool: GraphPool,
    pub capture_mode: CaptureMode,
    pub programs: Vec<Program>,
    pub peer: Peer,
    pub napper: Option<Napper>,
    pub tally: Tally,
}

impl<'a> Actor<'a> {
    pub fn new(site: &'a Site, capture_mode: CaptureMode, mut random: Rng) -> Result<Self> {
        let mut checked = || site.new_stream(&mut random);
        let (items, downloads, programs, peer, napper, tally) = Default::default();
        Ok(Self {
            streams: [checked()?, checked()?, checked()?],
            graph_pool: GraphPool::new(&site.caches[0])?,
            site,
            capture_mode,
            random,
            items,
            downloads,
            programs,
            peer,
            napper,
            tally,
        })
    }

    pub fn step(&mut self) -> Result {
        let checked = &self.any_stream();
        match self.random.u16(..1000) {
            560..592 => {
                let _cold = device_cache::cold();
                self.alloc_or_free(checked)
            }
            592..600 => self.use_region(checked),
            600..660 => self.copy(checked),
            660..730 => self.read_elsewhere(checked),
            730..770 => self.exchange_mail(),
            770..790 => self.use_raw_pointer(checked),
            790..830 => Ok(checked.instance.wait_for(&self.any_stream().instance)?),
            830..850 => Ok(checked.stream().synchronize()?),
            850..880 => self.upload(),
            880..910 => self.download(),
            910..918 => self.capture(checked),
            918..960 => self.launch(checked),
            960..970 => self.hand_over(checked),
            970 => self.allocate_remotely(checked),
            971..976 => {
                self.streams[self.random.usize(..3)] = self.site.new_stream(&mut self.random)?;
                Ok(())
            }
            976..978 => self.tidy(),
            // Or a real GPU would mostly be idle, and early reuse would do no harm.
            978..1000 => {
                Ok(checked.stream().delay(Duration::from_micros(self.random.u64(100..2000)))?)
            }
            _ => self.alloc_or_free(checked),
        }
    }

    pub fn any_stream(&mut self) -> CheckedStream {
        pick(&mut self.random, &self.streams)
    }

    pub fn value(&mut self) -> u8 {
        self.random.u8(1..)
    }

    /// What happens seldom.
    fn tidy(&mut self) -> Result {
        let Site { caches, pinned, services, .. } = self.site;
        match self.random.u8(..10) {
            0..3 => drop(pick(&mut self.random, caches).trim()?),
            3 => drop(pinned.trim()?),
            4 => drop(self.graph_pool.trim()?),
            5 => self.graph_pool = GraphPool::new(&caches[0])?,
            6 => self.site.device().synchronize()?,
            7 => caches[0].snapshot()?.check().expect("a snapshot adds up"),
            8 => self.reconnect(),
            _ => drop(services.as_ref().map(|it| it.pool.trim()).transpose()?),
        }
        Ok(())
    }
}

/// Takes one at random, if there are more than `least`.
pub fn take<T>(random: &mut Rng, from: &mut Vec<T>, least: usize) -> Option<T> {
    (from.len() > least).then(|| from.swap_remove(random.usize(..from.len())))
}
