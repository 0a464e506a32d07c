//! The open pools of a file so far, and their captures.

use std::collections::HashMap;

use crate::limits::MAX_POOLS;
use crate::{Cause, Limit, Op};

#[derive(Default)]
struct Pool {
    name: String,
    /// Set in a private pool.
    parent: Option<usize>,
    is_asleep: bool,
    is_capturing: bool,
    blocks: usize,
}

pub(crate) struct Pools {
    /// The first is the cache itself, which is always open.
    by_index: Vec<Pool>,
    indices: HashMap<u64, usize>,
    spare_indices: Vec<usize>,
}

impl Default for Pools {
    fn default() -> Self {
        Self { by_index: vec![Pool::default()], indices: HashMap::new(), spare_indices: vec![] }
    }
}

impl Pools {
    pub fn index(&self, id: u64) -> Result<usize, Cause> {
        if id == 0 { Ok(0) } else { self.indices.get(&id).copied().ok_or(Cause::NoSuchPool(id)) }
    }

    pub fn name(&self, index: usize) -> Option<&str> {
        self.by_index.get(index).filter(|_| index > 0).map(|pool| &*pool.name)
    }

    pub fn blocks_in(&mut self, index: usize) -> &mut usize {
        &mut self.by_index[index].blocks
    }

    pub fn is_empty(&self, id: u64) -> bool {
        self.index(id).is_ok_and(|index| self.by_index[index].blocks == 0)
    }

    /// The pool itself, or that from which a private one was made.
    pub fn general_of(&self, index: usize) -> usize {
        self.by_index[index].parent.unwrap_or(index)
    }

    pub fn set_asleep(&mut self, id: u64, is_asleep: bool) -> Result<usize, Cause> {
        let index = self.index(id)?;
        match &mut self.by_index[index] {
            Pool { parent: Some(_), .. } => {
                Err(Cause::OutOfOrder("a private pool sleeps only with its parent"))
            }
            pool if pool.is_asleep == is_asleep => Err(Cause::OutOfOrder(
                ["the pool is awake", "the pool sleeps already"][usize::from(is_asleep)],
            )),
            pool => {
                pool.is_asleep = is_asleep;
                Ok(index)
            }
        }
    }

    pub fn open_named(
        &mut self,
        id: u64,
        name: Option<String>,
        is_region: bool,
    ) -> Result<Op, Cause> {
        let name = name.unwrap_or_else(|| format!("pool {id}"));
        Ok(Op::OpenPool { pool: self.open(id, Pool { name, ..Pool::default() })?, is_region })
    }

    pub fn open_private(&mut self, id: u64, parent: u64) -> Result<Op, Cause> {
        let parent = self.index(parent)?;
        if self.by_index[parent].parent.is_some() {
            return Err(Cause::OutOfOrder("a private pool cannot be made from another"));
        }
        let pool =
            Pool { name: format!("graph pool {id}"), parent: Some(parent), ..Pool::default() };
        Ok(Op::OpenGraphPool { pool: self.open(id, pool)?, parent })
    }

    fn open(&mut self, id: u64, pool: Pool) -> Result<usize, Cause> {
        if self.index(id).is_ok() {
            return Err(Cause::OutOfOrder("a pool with this number is open already"));
        }
        if self.indices.len() == MAX_POOLS {
            return Err(Limit::Pools.into());
        }
        let index = self.spare_indices.pop().unwrap_or(self.by_index.len());
        self.by_index.resize_with(self.by_index.len().max(index + 1), Pool::default);
        self.by_index[index] = pool;
        self.indices.insert(id, index);
        Ok(index)
    }

    pub fn begin(&mut self, id: u64, stream: usize) -> Result<Op, Cause> {
        let pool = self.index(id)?;
        match &mut self.by_index[pool] {
            Pool { parent: None, .. } => Err(Cause::OutOfOrder("the pool is not private")),
            Pool { is_capturing: true, .. } => {
                Err(Cause::OutOfOrder("the pool has a capture open"))
            }
            Pool { is_capturing, .. } => {
                *is_capturing = true;
                Ok(Op::BeginCapture { pool, stream })
            }
        }
    }

    pub fn finish(&mut self, id: u64) -> Result<Op, Cause> {
        let pool = self.index(id)?;
        match std::mem::take(&mut self.by_index[pool].is_capturing) {
            true => Ok(Op::EndCapture { pool }),
            false => Err(Cause::OutOfOrder("the pool has no capture open")),
        }
    }

    pub fn close(&mut self, id: u64) -> Result<Op, Cause> {
        let pool = self.indices.remove(&id).ok_or(Cause::NoSuchPool(id))?;
        if self.by_index[pool].is_capturing || self.by_index[pool].blocks > 0 {
            return Err(Cause::OutOfOrder("the pool still has blocks or a capture"));
        }
        self.spare_indices.push(pool);
        Ok(Op::ClosePool { pool })
    }
}
