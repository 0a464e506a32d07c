//! The contestants.

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Allocator {
    Vramp,
    Torch,
    TorchExpandable,
    DriverPool,
    RmmPool,
    RmmArena,
    Cub,
}

impl Allocator {
    /// Whether its size must be chosen in advance.
    pub fn has_fixed_size(self) -> bool {
        matches!(self, Self::RmmPool | Self::RmmArena)
    }

    pub fn torch_settings(self) -> &'static str {
        match self {
            Self::TorchExpandable => "expandable_segments:True",
            _ => "expandable_segments:False",
        }
    }
}

impl std::fmt::Display for Allocator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.to_possible_value().ok_or(std::fmt::Error)?.get_name())
    }
}
