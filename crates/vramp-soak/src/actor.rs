//! One thread's share of a world on one device, and its choice of the next operation.

use std::time::Duration;

use fastrand::Rng;
use graph_pool::{CaptureMode, GraphPool};

use crate::buffers::Item;
use crate::graphs::Program;
use crate::pinned::Download;
use crate::refusal::Result;
use crate::sharing::Peer;
use crate::site::{Lane, Site, pick};
use crate::tally::Tally;

pub struct Actor<'a> {
    pub site: &'a Site,
    pub random: Rng,
    pub lanes: [Lane; 3],
    pub items: Vec<Item>,
    pub downloads: Vec<Download>,
    pub graph_pool: GraphPool,
    pub capture_mode: CaptureMode,
    pub programs: Vec<Program>,
    pub peer: Peer,
    pub tally: Tally,
}

impl<'a> Actor<'a> {
    pub fn new(site: &'a Site, capture_mode: CaptureMode, mut random: Rng) -> Result<Self> {
        let mut lane = || site.new_lane(&mut random);
        let (items, downloads, programs, peer, tally) = Default::default();
        Ok(Self {
            lanes: [lane()?, lane()?, lane()?],
            graph_pool: GraphPool::new(&site.caches[0])?,
            site,
            capture_mode,
            random,
            items,
            downloads,
            programs,
            peer,
            tally,
        })
    }

    pub fn step(&mut self) -> Result {
        let lane = &self.lane();
        match self.random.u16(..1000) {
            600..660 => self.copy(lane),
            660..730 => self.read_elsewhere(lane),
            730..770 => self.exchange_mail(),
            770..790 => self.use_raw_pointer(lane),
            790..830 => Ok(lane.instance.wait_for(&self.lane().instance)?),
            830..850 => Ok(lane.stream().synchronize()?),
            850..880 => self.upload(),
            880..910 => self.download(),
            910..918 => self.capture(lane),
            918..960 => self.launch(lane),
            960..970 => self.hand_over(lane),
            970 => self.allocate_remotely(lane),
            971..976 => {
                self.lanes[self.random.usize(..3)] = self.site.new_lane(&mut self.random)?;
                Ok(())
            }
            976..978 => self.tidy(),
            // Or a real GPU would mostly be idle, and early reuse would do no harm.
            978..1000 => {
                Ok(lane.stream().delay(Duration::from_micros(self.random.u64(100..2000)))?)
            }
            _ => self.alloc_or_free(lane),
        }
    }

    pub fn lane(&mut self) -> Lane {
        pick(&mut self.random, &self.lanes)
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
