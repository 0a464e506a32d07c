//! Printing tables, and verdicts on targets.

use anyhow::{Result, ensure};

use crate::output::print_line;

pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

/// A figure's name, its bound, and its value if it was measured.
pub type Target = (&'static str, Bound, Option<f64>);

pub fn print_table(title: &str, header: Vec<String>, rows: impl IntoIterator<Item = Vec<String>>) {
    print_line(format!(
        "\n### {title}\n\n| {} |\n|{}",
        header.join(" | "),
        "---|".repeat(header.len())
    ));
    rows.into_iter().for_each(|row| print_line(format!("| {} |", row.join(" | "))));
}

/// Fails if one is missed.
pub fn print_verdicts(targets: impl IntoIterator<Item = Target>) -> Result<()> {
    let mut missed = 0;
    let rows = targets.into_iter().map(|(name, bound, value)| {
        let (target, met) = match bound {
            Bound::AtMost(most) => (format!("at most {most}"), value.map(|it| it <= most)),
            Bound::AtLeast(least) => (format!("at least {least}"), value.map(|it| it >= least)),
        };
        missed += usize::from(met == Some(false));
        let verdict = met.map_or("not measured", |met| if met { "met" } else { "MISSED" });
        let value = value.map_or(String::new(), |it| format!("{it:.3}"));
        vec![name.into(), target, value, verdict.into()]
    });
    print_table("Targets", ["Figure", "Target", "Measured", ""].map(Into::into).into(), rows);
    ensure!(missed == 0, "targets missed: {missed}");
    Ok(())
}
