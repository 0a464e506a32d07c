//! What the doctor has found, as text and as JSON.

use std::fmt::{self, Display};

#[derive(serde::Serialize)]
pub struct Diagnosis {
    pub sections: Vec<Section>,
}

#[derive(serde::Serialize)]
pub struct Section {
    title: String,
    findings: Vec<Finding>,
}

#[derive(serde::Serialize)]
pub struct Finding {
    topic: &'static str,
    status: Status,
    detail: String,
    advice: Option<String>,
}

#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Problem,
    Untried,
}

impl Section {
    pub fn new(title: impl Into<String>, findings: Vec<Finding>) -> Self {
        Self { title: title.into(), findings }
    }
}

impl Finding {
    pub fn ok(topic: &'static str, detail: impl Display) -> Self {
        Self { topic, status: Status::Ok, detail: detail.to_string(), advice: None }
    }

    pub fn problem(topic: &'static str, detail: impl Display, advice: impl Display) -> Self {
        Self { status: Status::Problem, ..Self::ok(topic, detail) }.advise(advice)
    }

    pub fn untried(topic: &'static str, detail: impl Display) -> Self {
        Self { status: Status::Untried, ..Self::ok(topic, detail) }
    }

    /// The outcome of a trial. `advice` is for its failure.
    pub fn of(
        topic: &'static str,
        outcome: Result<impl Display, impl Display>,
        advice: &str,
    ) -> Self {
        outcome.map_or_else(|it| Self::problem(topic, it, advice), |it| Self::ok(topic, it))
    }

    pub fn advise(self, advice: impl Display) -> Self {
        Self { advice: Some(advice.to_string()), ..self }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Problem => "PROBLEM",
            Status::Untried => "untried",
        };
        writeln!(f, "  {status:<9}{:<15}{}", self.topic, self.detail)?;
        let mut advice = self.advice.iter().flat_map(|advice| advice.lines());
        advice.try_for_each(|line| writeln!(f, "{:26}> {line}", ""))
    }
}

impl Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Section { title, findings } in &self.sections {
            writeln!(f, "{title}")?;
            findings.iter().try_for_each(|finding| finding.fmt(f))?;
        }
        Ok(())
    }
}
