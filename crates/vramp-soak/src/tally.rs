//! How much a run has done, which shows that it has not passed by doing nothing.

use std::fmt;
use std::ops::AddAssign;

macro_rules! tally {
    ($($field:ident: $label:literal),*) => {
        #[derive(Clone, Copy, Default)]
        pub struct Tally {
            $(pub $field: u64),*
        }

        impl AddAssign for Tally {
            fn add_assign(&mut self, other: Self) {
                $(self.$field += other.$field;)*
            }
        }

        impl fmt::Display for Tally {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                $(writeln!(f, "{:<18}{}", $label, self.$field)?;)*
                Ok(())
            }
        }
    };
}

tally!(
    worlds: "worlds",
    operations: "operations",
    checks: "checked reads",
    launches: "graph launches",
    hand_offs: "hand-offs",
    wakes: "wakes",
    unspilled_bytes: "bytes unspilled",
    refusals: "refusals",
    faults: "failed calls",
    driver_calls: "simulated calls"
);
