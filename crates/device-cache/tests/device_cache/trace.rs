//! Reading back a recorded trace, and holding it to the format's rules.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

#[derive(Debug, Default)]
pub struct Trace {
    pub text: String,
    pub allocations: usize,
    /// Requested bytes at the end, by pool.
    pub requested: BTreeMap<u64, u64>,
    pub peak: u64,
    pub is_complete: bool,
}

impl Trace {
    #[track_caller]
    pub fn read(path: impl AsRef<Path>) -> Self {
        let text = std::fs::read_to_string(path).unwrap();
        let mut lines = text[..text.rfind('\n').unwrap()].lines();
        assert_eq!(lines.next(), Some("op,id,bytes,stream,pool,tag,site,name"));
        assert_eq!(lines.next(), Some("version,2,,,,,,"));
        let (mut trace, mut live) = (Self::default(), BTreeMap::new());
        let (mut pools, mut captures) = (BTreeSet::from([0]), BTreeMap::new());
        for line in lines {
            let fields: Vec<_> = line.split(',').collect();
            let [id, bytes, stream, pool] = [1, 2, 3, 4].map(|at| fields[at].parse::<u64>().ok());
            let pool = pool.unwrap_or(0);
            assert!(!trace.is_complete && fields.len() >= 8 && pools.contains(&pool), "{line}");
            let is_valid = match fields[0] {
                "alloc" => {
                    trace.add(pool, bytes.unwrap());
                    live.insert(id, (bytes, stream, pool)).is_none()
                }
                "free" => live.remove(&id).is_some_and(|(len, own, pool)| {
                    *trace.requested.entry(pool).or_default() -= len.unwrap();
                    (len, own) == (bytes, stream)
                }),
                "use" | "share" => live.contains_key(&id),
                "pool" | "private" => pools.insert(id.unwrap()),
                "begin" => captures.insert(pool, stream).is_none(),
                "finish" => captures.remove(&pool) == Some(stream),
                "close" => {
                    let is_empty = trace.requested.get(&pool).is_none_or(|&bytes| bytes == 0);
                    pools.remove(&pool) && is_empty && !captures.contains_key(&pool)
                }
                "end" => {
                    trace.is_complete = true;
                    bytes == Some(trace.peak)
                }
                op => ["device", "wait", "trim", "refuse"].contains(&op),
            };
            assert!(is_valid, "{line}");
        }
        Self { text, ..trace }
    }

    fn add(&mut self, pool: u64, bytes: u64) {
        *self.requested.entry(pool).or_default() += bytes;
        self.peak = self.peak.max(self.requested.values().sum());
        self.allocations += 1;
    }
}
