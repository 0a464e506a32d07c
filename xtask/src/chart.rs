//! The chart of the benchmarks page. It is drawn from that page's tables, so no figure stands twice.

use anyhow::{Context, Result, ensure};
use plotters::prelude::*;
use xshell::Shell;

const PAGE: &str = "docs/benchmarks.md";
const CHART: &str = "docs/benchmarks.svg";
/// Those of Okabe and Ito, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 0, 0),
    RGBColor(213, 94, 0),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(204, 121, 167),
];

/// An allocator's name, and its figure for each trace.
type Column<'a> = (&'a str, Vec<f64>);

/// With `check` it only compares the file with what the tables give.
pub fn run(shell: &Shell, check: bool) -> Result<()> {
    let page = shell.read_file(PAGE)?;
    let times = columns(&page, "Later passes, ns per operation")?;
    let chart = draw(&times, &columns(&page, "Peak reserved / peak requested")?)?;
    if check {
        ensure!(shell.read_file(CHART)? == chart, "{CHART} is stale: run `cargo xtask chart`");
        return Ok(());
    }
    Ok(shell.write_file(CHART, chart)?)
}

fn columns<'a>(page: &'a str, title: &str) -> Result<Vec<Column<'a>>> {
    let (_, table) = page.split_once(&format!("# {title}\n\n")).context(title.to_string())?;
    let mut rows = (table.lines().take_while(|line| line.starts_with("|")))
        .map(|line| line.trim_matches('|').split('|').skip(1).map(str::trim));
    let header = rows.next().with_context(|| format!("no table under {title}"))?;
    let mut columns: Vec<Column> = header.map(|name| (name, Vec::new())).collect();
    for row in rows.skip(1) {
        for (cell, (name, figures)) in row.zip(&mut columns) {
            figures.push(cell.parse().with_context(|| format!("{title}: {name} has {cell:?}"))?);
        }
    }
    Ok(columns)
}

fn draw(times: &[Column], ratios: &[Column]) -> Result<String> {
    ensure!(times.len() <= COLOURS.len(), "there are more allocators than colours");
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (760, 440)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption("One dot for each allocator and trace. Lower left is better.", ("sans-serif", 20))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d((10f64..4000.).log_scale(), (0.1f64..1000.).log_scale())?;
    (chart.configure_mesh().light_line_style(BLACK.mix(0.04)).label_style(("sans-serif", 16)))
        .x_desc("Time per operation when the trace repeats, ns")
        .y_desc("Reserved beyond the request, at the peak")
        .x_label_formatter(&|ns| format!("{ns}"))
        .y_label_formatter(&|percent| format!("{percent}%"))
        .draw()?;
    for (((name, times), (other, ratios)), colour) in times.iter().zip(ratios).zip(COLOURS) {
        ensure!(name == other, "one table has {name} where the other has {other}");
        let dot = move |at| Circle::new(at, 5, colour.mix(0.85).filled());
        let dots = times.iter().zip(ratios).map(|(&ns, ratio)| dot((ns, (ratio - 1.) * 100.)));
        let series = chart.draw_series(dots)?;
        series.label(*name).legend(move |(x, y)| Circle::new((x + 10, y), 5, colour.filled()));
    }
    (chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft))
        .label_font(("sans-serif", 17))
        .background_style(WHITE)
        .border_style(BLACK.mix(0.2))
        .draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
