//! Settings as text, tracking and poisoning.

use std::time::Duration;

use device_cache::{Config, DeviceCache, Error, ErrorKind, POISON, Reuse, Strategy, tag};

use crate::rig::*;

on_both_backends![poison_follows_all_work_and_precedes_the_next_owner];

#[test]
fn text_sets_what_code_would() {
    let text = " Strategy: segments,reuse=wait, limit:16GiB,headroom:512 MiB,max_wait_ms:250,exact_peaks:true,\
                track:TRUE,poison:true,max_split_size:64MiB,min_bin:1KiB,bin_growth:8,max_bin:2MiB,max_cached:0,\
                record:a:b=c.csv,oom_snapshot=oom.json";
    let in_code = Config::new().strategy(Strategy::Segments).reuse(Reuse::Wait).limit(16 * GIB);
    let in_code =
        in_code.headroom(512 * MIB).max_wait(Duration::from_millis(250)).exact_peaks(true);
    let in_code = in_code
        .track(true)
        .poison(true)
        .max_split_size(64 * MIB)
        .bins(KIB, 8, 2 * MIB)
        .max_cached(0)
        .record("a:b=c.csv")
        .oom_snapshot("oom.json");
    assert_eq!(format!("{:?}", text.parse::<Config>().unwrap()), format!("{in_code:?}"));
    for strategy in STRATEGIES {
        assert_eq!(strategy.to_string().parse(), Ok(strategy));
    }
}

#[test]
fn none_lifts_each_bound() {
    let keys = ["limit", "max_split_size", "max_bin", "max_cached"];
    let all = |value| keys.map(|key| format!("{key}:{value}")).join(",");
    let lifted = Config::new().apply(&all("1GiB")).unwrap().apply(&all("None")).unwrap();
    assert_eq!(format!("{lifted:?}"), format!("{:?}", Config::new()));
}

#[test]
fn a_bad_setting_is_named_with_the_valid_ones() {
    let texts = [
        "limt:1GiB",
        "strategy:fast",
        "reuse",
        "limit:-1",
        "track:yes",
        "max_wait_ms:1s",
        "bin_growth:1",
        "max_bin:8",
        "max_split_size:1MiB",
        "record",
        "oom_snapshot:true",
    ];
    insta::assert_snapshot!(
        texts.map(|text| text.parse::<Config>().unwrap_err().to_string()).join("\n")
    );
    let made = DeviceCache::with_config(&Rig::sim().device, Config::new().bins(0, 2, 8));
    assert!(
        matches!(made.map_err(Error::into_kind), Err(ErrorKind::Config(error)) if error.key() == "min_bin")
    );
}

#[test]
fn tracking_counts_by_tag_and_call_site() {
    let rig = Rig::sim();
    let (cache, [a]) = rig.cache(Config::new().track(true));
    let (line, from_one_line) = (line!(), |len| a.alloc(len).unwrap());
    let outer = tag("weights");
    let _weights = [from_one_line(3000), from_one_line(4 * MIB)];
    let inner = tag("cache");
    drop(outer);
    let (_kept, freed) = (from_one_line(100), from_one_line(900));
    drop((freed, inner));
    let raw = cache.raw_alloc(5).unwrap();

    let sites = cache.sites();
    let rows: Vec<_> = sites
        .iter()
        .map(|it| {
            (it.tag.as_deref(), it.live_bytes, it.peak_bytes, it.live_buffers, it.allocations)
        })
        .collect();
    let weights = 4 * MIB + 3000;
    assert_eq!(
        rows,
        [
            (Some("weights"), weights, weights, 2, 2),
            (Some("cache"), 100, 1000, 1, 2),
            (None, 5, 5, 1, 1)
        ]
    );
    assert!(sites.iter().all(|site| site.location.file() == file!() && site.device == 0));
    assert_eq!(sites[0].location.line(), line);
    cache.raw_delete(raw).unwrap();
    assert_eq!(cache.sites().iter().map(|site| site.live_buffers).sum::<u64>(), 3);
    assert_eq!(rig.cache::<0>(Config::new()).0.sites(), []);
}

fn poison_follows_all_work_and_precedes_the_next_owner(rig: &Rig) {
    for strategy in [Strategy::Paged, Strategy::Segments, Strategy::Binned] {
        for len in [1000, 32 * MIB] {
            let (_, [a, b]) = rig.cache(Config::new().strategy(strategy).poison(true));
            drop(filled(&a, len, 1));
            let mut buffer = a.alloc(len).unwrap();
            assert_holds(&buffer, POISON);

            let (ptr, gate) = (buffer.ptr(), hold(&b));
            write_on(&b, &mut buffer, 2);
            drop(buffer);
            a.stream().synchronize().unwrap();
            gate.open();
            rig.device.synchronize().unwrap();
            let mut bytes = vec![0; 1000];
            unsafe { a.stream().download(ptr, &mut bytes) }.unwrap();
            assert_eq!(bytes, [POISON; 1000]);
        }
    }
}
