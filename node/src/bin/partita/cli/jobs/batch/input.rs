//! Reading a batch file, a line at a time.

use std::{
    collections::{HashMap, hash_map::Entry},
    fmt,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
    str::FromStr,
};

use miette::{Report, Result, ensure, miette};

use crate::server::{
    api::{
        ENDPOINTS, Endpoint,
        json::{self, MAX_REQUEST_BYTES},
    },
    error::ApiError,
};

/// How a file of JSON begins in UTF-16, with a byte order mark or without.
const WIDE_OPENINGS: [&[u8]; 4] = [b"\xff\xfe", b"\xfe\xff", b"{\0\"\0", b"\0{\0\""];

/// Part `index` of `count`, counted from 1.
#[derive(Clone, Copy)]
pub(in crate::cli) struct Shard {
    index: usize,
    count: usize,
}

impl Shard {
    pub(super) const WHOLE: Self = Self { index: 1, count: 1 };

    fn takes(self, request: usize) -> bool {
        request % self.count == self.index - 1
    }
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text
            .split_once('/')
            .map(|(i, n)| (i.trim().parse(), n.trim().parse()));
        match numbers {
            Some((Ok(index), Ok(count))) if (1..=count).contains(&index) => {
                Ok(Self { index, count })
            }
            _ => Err(format!(
                "a shard is I/N with I from 1 to N, such as 2/3, and not {text}"
            )),
        }
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

pub(super) struct Line {
    pub number: usize,
    pub custom_id: Option<String>,
    pub request: Result<Request, ApiError>,
}

pub(super) struct Request {
    pub endpoint: Endpoint,
    /// JSON.
    pub body: Vec<u8>,
}

pub(super) struct Input {
    path: PathBuf,
    shard: Shard,
    pub hash: blake3::Hash,
    /// In this shard.
    pub requests: usize,
}

impl Input {
    pub(super) fn open(path: &Path, shard: Shard) -> Result<Self> {
        let unreadable = |cause| cannot_read(path, cause);
        let name = path.display();
        ensure!(
            path.metadata().map_err(unreadable)?.is_file(),
            "{name} is not a regular file"
        );
        let mut requests = 0;
        for (request, line) in filled_lines(path).map_err(unreadable)?.enumerate() {
            let (_, text) = line.map_err(unreadable)?;
            let wide = request == 0 && WIDE_OPENINGS.iter().any(|start| text.starts_with(start));
            ensure!(!wide, "{name} is not UTF-8 text; save it as UTF-8");
            requests += usize::from(shard.takes(request));
        }
        Ok(Self {
            path: path.into(),
            shard,
            hash: hash(path)?,
            requests,
        })
    }

    pub(super) fn name(&self) -> impl fmt::Display {
        self.path.display()
    }

    pub(super) fn is_unchanged(&self) -> Result<bool> {
        Ok(hash(&self.path)? == self.hash)
    }

    /// This shard's lines. The others are read too, since an id must be unique among all.
    pub(super) fn lines(&self) -> Result<impl Iterator<Item = Result<Line>>> {
        let unreadable = |cause| cannot_read(&self.path, cause);
        let mut ids = HashMap::new();
        let lines = filled_lines(&self.path).map_err(unreadable)?.enumerate();
        Ok(lines.filter_map(move |(request, line)| match line {
            Ok((number, text)) => {
                let line = read_line(number, &text, &mut ids);
                self.shard.takes(request).then_some(Ok(line))
            }
            Err(cause) => Some(Err(unreadable(cause))),
        }))
    }
}

/// `ids` holds the line on which each id was first seen.
fn read_line(number: usize, text: &[u8], ids: &mut HashMap<String, usize>) -> Line {
    let json = match json::without_byte_order_mark(text).trim_ascii_start() {
        [b'[', ..] => Err(ApiError::bad_request(
            "this is a JSON list; put each request on a line of its own, with no brackets or commas",
        )),
        _ => json::parse(text),
    };
    let custom_id = json
        .as_ref()
        .ok()
        .and_then(|json| json["custom_id"].as_str())
        .map(String::from);
    let request = json.and_then(|json| {
        let refuse = |problem: &str| ApiError::bad_request(problem);
        let id = custom_id
            .clone()
            .ok_or(refuse("a request needs a custom_id that is a string"))?;
        match ids.entry(id) {
            Entry::Vacant(free) => free.insert(number),
            Entry::Occupied(first) => {
                return Err(refuse(&format!(
                    "line {} has the same custom_id",
                    first.get()
                )));
            }
        };
        if !json["method"]
            .as_str()
            .is_none_or(|method| method.eq_ignore_ascii_case("POST"))
        {
            return Err(refuse("the method must be POST"));
        }
        let endpoint = json["url"].as_str().and_then(Endpoint::at);
        let urls = ENDPOINTS.map(|endpoint| endpoint.path).join(", ");
        Ok(Request {
            endpoint: endpoint.ok_or(refuse(&format!("the url must be one of {urls}")))?,
            body: json["body"].to_string().into_bytes(),
        })
    });
    Line {
        number,
        custom_id,
        request,
    }
}

/// The lines that are not blank, with their numbers. One over the limit is cut just past it.
fn filled_lines(
    path: &Path,
) -> io::Result<impl Iterator<Item = io::Result<(usize, Vec<u8>)>> + use<>> {
    let mut reader = BufReader::new(File::open(path)?);
    let mut number = 0;
    let mut next = move || loop {
        let mut text = Vec::new();
        if reader
            .by_ref()
            .take(MAX_REQUEST_BYTES as u64 + 1)
            .read_until(b'\n', &mut text)?
            == 0
        {
            return Ok(None);
        }
        if text.pop_if(|last| *last == b'\n').is_none() {
            reader.skip_until(b'\n')?;
        }
        number += 1;
        if !json::without_byte_order_mark(&text).trim_ascii().is_empty() {
            return Ok(Some((number, text)));
        }
    };
    Ok(std::iter::from_fn(move || next().transpose()))
}

fn hash(path: &Path) -> Result<blake3::Hash> {
    let hashed =
        File::open(path).and_then(|file| Ok(blake3::Hasher::new().update_reader(file)?.finalize()));
    hashed.map_err(|cause| cannot_read(path, cause))
}

pub(super) fn cannot_read(path: &Path, cause: io::Error) -> Report {
    miette!("cannot read {}: {cause}", path.display())
}
