//! The finding of a run that stops at its first NaN or infinity.

use tilesim_isa::Site;

use crate::{Actor, Fault, Kind, Options, Stop};

/// A NaN or an infinity that was made from finite inputs.
pub(crate) struct NonFinite {
    pub value: f64,
    /// Empty for a sum of many.
    pub inputs: Vec<f64>,
}

impl NonFinite {
    pub fn stop(self, site: &Site, actor: Actor, options: &Options) -> Result<(), Stop> {
        let inputs: Vec<_> = self.inputs.iter().map(|&input| shortest(input)).collect();
        let inputs = if inputs.is_empty() { "finite inputs".to_owned() } else { inputs.join(", ") };
        let fault =
            Fault::new(Kind::Assertion, format!("an operation makes {} from {inputs}", self.value))
                .with_note("the run was asked to stop at the first NaN or infinity")
                .with_help(
                    "if the value is masked later, pass this line to `ignore` as an assertion",
                );
        match fault.at(site, actor) {
            Stop::Finding(finding) if options.ignores(&finding) => Ok(()),
            stop => Err(stop),
        }
    }
}

fn shortest(value: f64) -> String {
    if f64::from(value as f32) == value {
        format!("{:?}", value as f32)
    } else {
        format!("{value:?}")
    }
}
