//! A verdict in plain words, the same on the page and in the terminal.

use vramp_snapshot::shortage::spill_gib;

use super::cause::{Cause, Facts, Memory};
use super::retry::Retry;
use crate::output::size;

pub fn title(facts: &Facts) -> &'static str {
    match facts.cause() {
        Cause::TooMuchLive if facts.is_too_large() => "too large a request",
        Cause::TooMuchLive => "too much live memory",
        Cause::Fragmentation => "fragmentation",
        Cause::PendingFrees => "pending frees",
        Cause::KeptByPools => "memory kept by private pools",
        Cause::Limit => "a limit",
        Cause::Unknown => "the file does not say why",
    }
}

pub fn reason(facts: &Facts) -> String {
    let live = format!("Live blocks held {}", size(facts.live));
    let Some(memory @ Memory { idle, .. }) = facts.memory else {
        return match facts.device_total.filter(|_| facts.cause() == Cause::TooMuchLive) {
            Some(total) => format!("{live}, and the whole GPU has {}.", size(total)),
            None => format!("{live}. The file does not show how much memory there was."),
        };
    };
    let [free, longest, pending] = [idle.free(), idle.longest, idle.pending].map(size);
    let [reserved, device_free] = [memory.reserved, memory.device_free].map(size);
    match facts.cause() {
        Cause::TooMuchLive | Cause::Unknown => format!(
            "{live} of the {} that the allocator had reserved or saw free on the device.",
            size(memory.total())
        ),
        Cause::Limit => format!(
            "{live} of {reserved} reserved, and the device still had {device_free} free. So a cap \
             most likely stopped the allocator, such as PyTorch's memory fraction or vramp's limit."
        ),
        Cause::PendingFrees => format!(
            "{live}. Another {pending} was freed, but still waited for work on other streams. \
             The longest free range was {longest}, and the device had {device_free} free."
        ),
        Cause::KeptByPools => format!(
            "{live}. Another {} was free, but kept by the private pools of graphs or `MemPool`s, \
             which lend nothing. The device had {device_free} free.",
            size(memory.kept_by_pools)
        ),
        Cause::Fragmentation if idle.longest >= facts.bytes => format!(
            "{live}, among {free} of free ranges. The longest, of {longest}, was long enough, but \
             was kept for another stream, pool or size of block. The device had {device_free} free."
        ),
        Cause::Fragmentation => {
            let rounding =
                (memory.reserved - idle.free() - idle.pending).saturating_sub(facts.live);
            let rounded = match idle.free().saturating_add(memory.device_free) < facts.bytes {
                true => format!(" and {} of rounding", size(rounding)),
                false => String::new(),
            };
            format!(
                "{live}{rounded}, among {free} of holes. The longest hole was {longest}, which is \
                 {} too short, and the device had {device_free} free.",
                size(facts.bytes - idle.longest)
            )
        }
    }
}

/// It says that vramp would help only if the retry was granted.
pub fn advice(facts: &Facts, room: Option<u64>, retry: Retry) -> String {
    let Some(room) = room else {
        return "To try the request again under vramp, give --limit the memory that the program had."
            .into();
    };
    let (cause, missing) = (facts.cause(), facts.missing_in(room));
    let within = match cause {
        Cause::Limit => format!("the {} that was already reserved", size(room)),
        Cause::Unknown => format!("the limit of {}", size(room)),
        _ => format!("the same {}", size(room)),
    };
    let replay = match retry {
        Retry::Granted if cause == Cause::Unknown => {
            return format!("Within {within}, vramp grants this request in a simulated replay.");
        }
        Retry::Granted => {
            return format!(
                "vramp would help: within {within}, it grants this request in a simulated replay."
            );
        }
        Retry::GrantedUnlessCapped => {
            return format!(
                "vramp would help, unless a memory fraction caps the job: within {within}, it \
                 grants this request in a simulated replay."
            );
        }
        Retry::GrantedAfterLateStart => format!(
            "vramp may help: within {within}, it grants this request in a simulated replay. But the \
             history starts late, so that replay lacks the holes from before it."
        ),
        Retry::Refused if missing > 0 && cause == Cause::Unknown => {
            format!(
                "No allocator can grant it within {within}: {} is missing. With VRAMP_CONF=spill:{}GiB \
                 or more, vramp puts that in host memory.",
                size(missing),
                spill_gib(missing)
            )
        }
        Retry::Refused if missing > 0 => String::new(),
        Retry::Refused => format!("Within {within}, vramp is refused too in a simulated replay."),
        Retry::Skipped => "To save time, this refusal was not tried again under vramp.".into(),
        Retry::Impossible => "A replay cannot show whether vramp would help.".into(),
    };
    format!("{} {replay}", remedy(facts)).trim().into()
}

pub fn advice_without_history(facts: &Facts, is_under_vramp: bool) -> String {
    let replay = match facts.cause() {
        Cause::TooMuchLive => "",
        _ if !is_under_vramp => "With no history, no replay can show whether vramp would help.",
        Cause::Fragmentation => {
            "Keep less live, or allocate the blocks that live long together, so that fewer of them \
             share a page with a hole."
        }
        Cause::Unknown => "The snapshot does not show what would help.",
        _ => "",
    };
    format!("{} {replay}", remedy(facts)).trim().into()
}

/// What would help under the allocator that refused.
fn remedy(facts: &Facts) -> String {
    let Memory { reserved, device_free, kept_by_pools, .. } = facts.memory.unwrap_or_default();
    let missing = facts.missing_on_device();
    match facts.cause() {
        Cause::TooMuchLive if facts.is_too_large() => format!(
            "At least {} was missing, and the request would not fit even alone, so check its shape. If \
             that is right, let vramp put what is missing in host memory, with VRAMP_CONF=spill:{}GiB or more.",
            size(missing),
            spill_gib(missing)
        ),
        Cause::TooMuchLive if missing > 0 => format!(
            "At least {} was missing, so it cannot fit on the device. Keep less live, ask for less, \
             or let vramp put what is missing in host memory, with VRAMP_CONF=spill:{}GiB or more.",
            size(missing),
            spill_gib(missing)
        ),
        Cause::Limit => {
            let cap = size(reserved.saturating_add(facts.segment_bytes()));
            let other_way = match kept_by_pools >= facts.bytes {
                true => format!(
                    "delete graphs or `MemPool`s: their private pools kept {} free",
                    size(kept_by_pools)
                ),
                false => "keep less live".into(),
            };
            format!("Raise the cap to about {cap}, or {other_way}.")
        }
        Cause::PendingFrees => "Synchronize the streams that used the freed blocks before this \
             request. A capture cannot wait, so in one, join those streams instead of calling \
             `record_stream`."
            .into(),
        Cause::KeptByPools => {
            "Delete the graphs or pools that are no longer needed, or let graphs share a pool."
                .into()
        }
        Cause::Fragmentation if device_free < facts.bytes => format!(
            "For a new segment, the device was at least {} short.",
            size(facts.bytes - device_free)
        ),
        Cause::TooMuchLive | Cause::Fragmentation => {
            "The device was nearly full, and a new segment needs a little more than the request."
                .into()
        }
        Cause::Unknown => String::new(),
    }
}
