//! Settings as text, such as `strategy:segments,limit:16GiB`.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use gpu_sys::Device;

use super::{Config, Reuse, Strategy, unless_empty};
use crate::error::ConfigError;

const VARIABLE: &str = "VRAMP_CONF";

const STRATEGIES: [(&str, Strategy); 6] = [
    ("paged", Strategy::Paged),
    ("segments", Strategy::Segments),
    ("binned", Strategy::Binned),
    ("fitted", Strategy::Fitted),
    ("driver-pool", Strategy::DriverPool),
    ("direct", Strategy::Direct),
];
const REUSES: [(&str, Reuse); 3] =
    [("finished", Reuse::Finished), ("wait", Reuse::Wait), ("never", Reuse::Never)];
const SWITCHES: [(&str, bool); 2] = [("true", true), ("false", false)];

/// Sets a key from its value, or says what values are valid.
type Setter = fn(&mut Config, &str) -> Result<(), String>;

const KEYS: [(&str, Setter); 21] = [
    ("strategy", |config, text| choice(&STRATEGIES, text).map(|it| config.strategy = it)),
    ("reuse", |config, text| choice(&REUSES, text).map(|it| config.reuse = it)),
    ("hidden_waits", |config, text| choice(&SWITCHES, text).map(|it| config.hidden_waits = it)),
    ("hidden_captures", |config, text| {
        choice(&SWITCHES, text).map(|it| config.hidden_captures = it)
    }),
    ("max_pending", |config, text| percent(text).map(|it| config.max_pending = it)),
    ("exportable", |config, text| choice(&SWITCHES, text).map(|it| config.exportable = it)),
    ("limit", |config, text| bound(text).map(|it| config.limit = it)),
    ("headroom", |config, text| size(text).map(|it| config.headroom = it)),
    ("spill", |config, text| bound(text).map(|it| config.spill = it.unwrap_or(0))),
    ("spill_idle_ms", |config, text| milliseconds(text).map(|it| config.spill_idle = it)),
    ("max_wait_ms", |config, text| milliseconds(text).map(|it| config.max_wait = it)),
    ("exact_peaks", |config, text| choice(&SWITCHES, text).map(|it| config.exact_peaks = it)),
    ("track", |config, text| choice(&SWITCHES, text).map(|it| config.track = it)),
    ("poison", |config, text| choice(&SWITCHES, text).map(|it| config.poison = it)),
    ("record", |config, text| path(text).map(|it| config.record = it)),
    ("oom_snapshot", |config, text| path(text).map(|it| config.oom_snapshot = it)),
    ("max_split_size", |config, text| bound(text).map(|it| config.max_split_size = it)),
    ("min_bin", |config, text| size(text).map(|it| config.min_bin = it)),
    ("bin_growth", |config, text| number(text).map(|it| config.bin_growth = it)),
    ("max_bin", |config, text| bound(text).map(|it| config.max_bin = it.unwrap_or(usize::MAX))),
    ("max_cached", |config, text| bound(text).map(|it| config.max_cached = it)),
];

impl Config {
    /// The defaults, changed by the environment variable `VRAMP_CONF` if that is set.
    pub fn from_env() -> Result<Self, ConfigError> {
        let text = std::env::var_os(VARIABLE).unwrap_or_default();
        Self::new().apply(&text.to_string_lossy()).map_err(|error| ConfigError {
            message: format!("{VARIABLE}: {error}").into(),
            ..error
        })
    }

    /// Changes the settings that `text` names, as `key:value` or `key=value` between commas.
    ///
    /// ```
    /// let config = device_cache::Config::new().apply("strategy:segments, limit:16GiB")?;
    /// # Ok::<(), device_cache::ConfigError>(())
    /// ```
    pub fn apply(mut self, text: &str) -> Result<Self, ConfigError> {
        for setting in text.split(',').filter(|setting| !setting.trim().is_empty()) {
            let (key, value) = setting.split_once([':', '=']).unwrap_or((setting, ""));
            let (key, value) = (key.trim(), value.trim());
            let set = choice(&KEYS, key).map_err(|valid| ConfigError {
                key: key.into(),
                message: format!("unknown key `{key}`: expected {valid}").into(),
            })?;
            set(&mut self, value).map_err(|valid| ConfigError::bad_value(key, value, &valid))?;
            // It would pass for an empty path, and so turn off what it asks for.
            if key == setting.trim() {
                return Err(ConfigError::bad_value(key, value, "the path of a file"));
            }
        }
        self.validate().map(|()| self)
    }

    /// Poison and the driver's free must follow all work that may use a block, which with hidden
    /// waits takes an event on the whole device.
    pub(crate) fn validate_for(&self, device: &Device) -> Result<(), ConfigError> {
        if self.source.is_some() && self.strategy == Strategy::DriverPool {
            let valid = "any other, in a cache that has a source of segments";
            return Err(ConfigError::bad_value("strategy", self.strategy, valid));
        }
        let queues_work = self.poison || self.strategy == Strategy::DriverPool;
        if self.hidden_waits && queues_work && !device.has_device_events() {
            let valid = "false, with `poison` or `driver-pool` on a driver before CUDA 12.5";
            return Err(ConfigError::bad_value("hidden_waits", true, valid));
        }
        self.validate()
    }

    fn validate(&self) -> Result<(), ConfigError> {
        let at_least = |key, value: usize, least: usize, valid| match value >= least {
            true => Ok(()),
            false => Err(ConfigError::bad_value(key, value, valid)),
        };
        at_least("bin_growth", self.bin_growth, 2, "at least 2")?;
        at_least("min_bin", self.min_bin, 1, "at least 1 byte")?;
        at_least("max_bin", self.max_bin, self.min_bin, "at least `min_bin`")?;
        at_least(
            "max_split_size",
            self.max_split_size.unwrap_or(usize::MAX),
            20 << 20,
            "at least 20MiB",
        )
    }
}

impl FromStr for Config {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        Self::new().apply(text)
    }
}

impl FromStr for Strategy {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        choice(&STRATEGIES, text).map_err(|valid| ConfigError::bad_value("strategy", text, &valid))
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(STRATEGIES.iter().find(|(_, strategy)| strategy == self).ok_or(fmt::Error)?.0)
    }
}

fn choice<T: Copy>(choices: &[(&str, T)], text: &str) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|&(_, value)| value).ok_or_else(|| {
        format!("one of {}", choices.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", "))
    })
}

fn size(text: &str) -> Result<usize, String> {
    // The parser saturates.
    let size = text.parse::<ByteSize>().ok().filter(|size| size.0 < u64::MAX);
    size.and_then(|size| size.0.try_into().ok())
        .ok_or_else(|| "a size such as 16GiB or 512MiB".into())
}

fn bound(text: &str) -> Result<Option<usize>, String> {
    match text.eq_ignore_ascii_case("none") {
        true => Ok(None),
        false => size(text).map(Some).map_err(|valid| valid + ", or none"),
    }
}

fn milliseconds(text: &str) -> Result<Duration, String> {
    match text.eq_ignore_ascii_case("none") {
        true => Ok(Duration::MAX),
        false => number(text).map(Duration::from_millis).map_err(|valid| valid + ", or none"),
    }
}

fn path(text: &str) -> Result<Option<PathBuf>, String> {
    match choice(&SWITCHES, text) {
        Ok(_) => Err("the path of a file, or nothing to turn it off".into()),
        Err(_) => Ok(unless_empty(text)),
    }
}

fn percent(text: &str) -> Result<Option<u32>, String> {
    let number = text.strip_suffix('%').and_then(|number| number.parse().ok());
    let is_valid = number.is_some() || text.eq_ignore_ascii_case("none");
    is_valid.then_some(number).ok_or_else(|| "a share such as 40%, or none".into())
}

fn number<T: FromStr>(text: &str) -> Result<T, String> {
    text.parse().map_err(|_| "a whole number".into())
}
