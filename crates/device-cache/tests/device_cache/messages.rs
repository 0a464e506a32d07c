//! What errors say.

use device_cache::CaptureError::*;
use device_cache::{Config, ErrorKind};

use crate::rig::*;

#[test]
fn each_error_names_its_cause() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new());
    let (_named, buffer) = (cache.create_pool("kv", Config::new()), a.alloc(100).unwrap());
    let provoked = [
        a.alloc(100 * GIB).err(),
        a.alloc(usize::MAX).err(),
        a.alloc_aligned(1, 3).err(),
        buffer.download(99, &mut [0; 2]).err(),
        cache.raw_delete(0x1000).err(),
        cache.create_pool("kv", Config::new()).err(),
    ];
    let of_captures =
        [DefaultStream, Capturing, NotCapturing, Broken, Unjoined, PoolBusy, Unordered];
    let messages: Vec<_> = (provoked.into_iter().map(|error| error.unwrap().into_kind()))
        .chain([ErrorKind::WrongDevice, ErrorKind::Unordered, ErrorKind::Forked])
        .chain(of_captures.into_iter().chain([InTheWay(0x1000), WrongPool]).map(ErrorKind::Capture))
        .map(|error| error.to_string())
        .collect();
    insta::assert_snapshot!(messages.join("\n"));
}
