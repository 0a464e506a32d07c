//! What `--report` writes: the page of `vramp report`, for each trace with its call sites named.

use std::collections::HashMap;
use std::error::Error;
use std::path::{Path, PathBuf};

use device_cache::fill_in_file_name;
use vramp_run_log::{Log, SiteId};

use super::symbols::{Caller, Symbols};
use crate::failure::Failure;
use crate::report;

/// One device's trace in one process, with its call sites named.
struct Trace {
    path: PathBuf,
    page: PathBuf,
    was_refused: bool,
    allocated_bytes: u64,
}

/// Finds the usual mistakes before the program runs, which may take hours.
pub fn check(page: &Path) -> Result<(), Failure> {
    let is_recorded = device_cache::Config::from_env().is_ok_and(|config| config.is_recorded());
    if is_recorded {
        return Err(Failure::Usage(
            "--report records a trace of its own: drop `record` from VRAMP_CONF",
        ));
    }
    report::check_page(&fill_in_file_name(page, 0, "0")).map(drop)
}

/// Of the traces that would have the same page, it takes one that was refused memory, or else the busiest.
pub fn write(page: &Path, logs: &[Log], symbols: &mut Symbols) -> Result<(), Failure> {
    let mut traces = Vec::new();
    for log in logs {
        let files = std::fs::read_dir(&log.folder)
            .map_err(|it| Failure::Unreadable(log.folder.clone(), it))?;
        let mut files = Vec::from_iter(files.flatten().map(|entry| entry.path()));
        files.retain(|file| file.extension().is_some_and(|it| it == "csv"));
        for file in files {
            let trace = name_sites(&file, (page, log), symbols);
            traces.push(
                trace.map_err(|it| {
                    Failure::Unreadable(file, std::io::Error::other(it.to_string()))
                })?,
            );
        }
    }
    traces.sort_by_key(|trace| (trace.was_refused, trace.allocated_bytes));
    let by_page = HashMap::<_, _>::from_iter(traces.iter().map(|trace| (&trace.page, trace)));
    if by_page.is_empty() {
        super::say("vramp: no page was written, since vramp has served no device memory\n");
    }
    by_page.into_iter().try_for_each(|(page, trace)| report::write(&trace.path, page))
}

/// Copies the trace, with each tag replaced by the function and the line of that call site.
fn name_sites(
    file: &Path,
    (page, log): (&Path, &Log),
    symbols: &mut Symbols,
) -> Result<Trace, Box<dyn Error>> {
    // After a reset of the device, the name has a number too.
    let name = file.file_stem().unwrap_or_default().to_string_lossy();
    let device = name.split('.').next().unwrap_or_default();
    let path = file.with_file_name(format!("{}, process {}, GPU {name}", log.name, log.pid));
    let mut trace = Trace {
        path,
        page: fill_in_file_name(page, log.pid, device),
        was_refused: false,
        allocated_bytes: 0,
    };

    let mut reader = csv::ReaderBuilder::new().flexible(true).from_path(file)?;
    let (header, mut writer) = (reader.headers()?.clone(), csv::Writer::from_path(&trace.path)?);
    let column = |name| header.iter().position(|it| it == name).ok_or("a column is missing");
    let (op, bytes, tag, site) = (column("op")?, column("bytes")?, column("tag")?, column("site")?);
    writer.write_record(&header)?;
    let mut callers = HashMap::<SiteId, Caller>::new();
    for row in reader.records() {
        let row = row?;
        // A process that was killed may have left half a row.
        if row.len() < header.len() {
            break;
        }
        let mut fields = Vec::from_iter(row.iter());
        trace.was_refused |= fields[op] == "refuse";
        trace.allocated_bytes += if fields[op] == "alloc" { fields[bytes].parse()? } else { 0 };
        if let Some(id) = fields[tag].parse().ok().filter(|&id: &SiteId| id < log.sites.len()) {
            let caller =
                callers.entry(id).or_insert_with(|| symbols.call_site(&log.sites[id].frames));
            (fields[tag], fields[site]) = (caller.function.as_deref().unwrap_or(""), &caller.place);
        }
        writer.write_record(fields)?;
    }
    writer.flush()?;
    Ok(trace)
}
