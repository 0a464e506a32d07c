//! The three forms of a snapshot, and bad files.

use std::process::Command;

use vramp_snapshot::{Error, Format, MAX_FILE_BYTES, Snapshot};

/// It must open with every later version of this crate, so it is never edited.
const VERSION_1: &str = include_str!("version-1.json");

fn fixture() -> Snapshot {
    Snapshot::read(VERSION_1.as_bytes()).unwrap()
}

fn written(snapshot: &Snapshot, format: Format) -> Vec<u8> {
    let mut bytes = Vec::new();
    snapshot.write(format, &mut bytes).unwrap();
    bytes
}

#[test]
fn version_1_opens_and_prints() {
    insta::assert_snapshot!(fixture());
}

#[test]
fn json_loses_nothing_and_a_name_chooses_the_format() {
    let (snapshot, folder) = (fixture(), tempfile::tempdir().unwrap());
    for (name, format) in
        [("a.PICKLE", Format::PyTorch), ("a.txt", Format::Text), ("a", Format::Json)]
    {
        snapshot.save(folder.path().join(name)).unwrap();
        assert_eq!(std::fs::read(folder.path().join(name)).unwrap(), written(&snapshot, format));
    }
    assert_eq!(Snapshot::open(folder.path().join("a")).unwrap(), snapshot);
}

#[test]
fn a_byte_order_mark_and_unknown_fields_change_nothing() {
    let text =
        format!("\u{feff}\r\n{}", VERSION_1.replace("\"strategy\"", "\"later\":[{}],\"strategy\""));
    assert_eq!(Snapshot::read(text.as_bytes()).unwrap(), fixture());
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let utf16 = Vec::from_iter(text.encode_utf16().flat_map(order));
        assert_eq!(Snapshot::read(&utf16[..]).unwrap(), fixture());
    }
}

#[test]
fn text_from_the_file_cannot_steer_a_terminal() {
    let text = VERSION_1.replace("weights", "\\u001b[2J").replace("\"kv\"", "\"\\u001b[2J\"");
    let printed = Snapshot::read(text.as_bytes()).unwrap().to_string();
    assert!(printed.contains("[2J") && !printed.contains('\u{1b}'));
}

#[test]
fn a_bad_file_says_what_is_wrong() {
    let changed = |change: fn(&mut Snapshot)| {
        let mut snapshot = fixture();
        change(&mut snapshot);
        String::from_utf8(written(&snapshot, Format::Json)).unwrap()
    };
    let files = [
        String::new(),
        "op,id,bytes,stream\n".into(),
        r#"{"segments":[]}"#.into(),
        r#"{"format":"vramp-snapshot","version":2,"device":7}"#.into(),
        VERSION_1[..VERSION_1.len() / 2].into(),
        VERSION_1.replacen("\"ordinal\":0", "\"ordinal\":-1", 1),
        VERSION_1.replacen("\"blocks\"", "\"blocs\"", 1),
        format!("{{\"a\":{}", "[".repeat(100_000)),
        changed(|it| it.device.ordinal = usize::MAX),
        changed(|it| it.streams.truncate(1)),
        changed(|it| it.pools[1].free.clear()),
        changed(|it| it.pools[1].backing.clear()),
        changed(|it| it.pools[1].blocks[0].pieces[0].end += 1),
        changed(|it| it.pools[0].backing.extend_from_within(..1)),
        changed(|it| it.pools[2].blocks[0].requested_bytes = Some(u64::MAX)),
        changed(|it| it.pools[2].reserved_bytes = 0),
        changed(|it| it.pools[2].reserved_bytes = u64::MAX),
    ];
    let messages = files.map(|file| Snapshot::read(file.as_bytes()).unwrap_err().to_string());
    insta::assert_snapshot!(messages.join("\n"));
}

#[test]
fn a_huge_or_endless_file_is_refused_at_once() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(MAX_FILE_BYTES + 1).unwrap();
    assert!(matches!(Snapshot::open(&file), Err(Error::TooLarge)));
    assert!(matches!(Snapshot::read(std::io::repeat(0)), Err(Error::NotASnapshot)));
}

#[test]
fn whatever_opens_after_a_number_is_changed_can_be_written_in_each_form() {
    let mut opened = 0;
    let is_digit = |it: char| it.is_ascii_digit();
    for at in VERSION_1.match_indices(':').map(|(at, _)| at + 1) {
        let (before, after) = (&VERSION_1[..at], VERSION_1[at..].trim_start_matches(is_digit));
        for number in [0, u64::MAX] {
            if let Ok(snapshot) = Snapshot::read(format!("{before}{number}{after}").as_bytes()) {
                assert!(written(&snapshot, Format::PyTorch).ends_with(b"."));
                assert!(written(&snapshot, Format::Text).starts_with(b"Device"));
                opened += 1;
            }
        }
    }
    assert!(opened > 50);
}

#[test]
fn the_pickle_stays_as_python_has_read_it() {
    insta::assert_binary_snapshot!(".pickle", written(&fixture(), Format::PyTorch));
}

#[test]
#[ignore = "needs python3"]
fn python_reads_the_pickle() {
    const PRINT: &str = "
import pickle, sys
data = pickle.load(open(sys.argv[1], 'rb'))
print(data['device_traces'])
for segment in data['segments']:
    blocks, at = segment.pop('blocks'), segment['address']
    print(segment)
    for block in blocks:
        assert block.pop('address') == at
        at += block['size']
        print(' ', *block.values())
    assert at == segment['address'] + segment['total_size']
";
    let (mut snapshot, folder) = (fixture(), tempfile::tempdir().unwrap());
    snapshot.device.ordinal = 1;
    let path = folder.path().join("snapshot.pickle");
    snapshot.save(&path).unwrap();
    let output = Command::new("python3").args(["-c", PRINT]).arg(path).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    insta::assert_snapshot!(String::from_utf8(output.stdout).unwrap());
}
