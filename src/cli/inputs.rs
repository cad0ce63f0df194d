//! Finds each array that a run takes: in the user's files, or else from the seed.

use std::path::{Path, PathBuf};

use tilesim_isa::spelling::{closest, did_you_mean};

use super::arrays::{self, MAX_ELEMENTS, Stored};
use super::source::Source;
use super::{Status, Stop};
use crate::Dtype;
use crate::single::Tensor;

pub struct Inputs {
    offered: Vec<Offered>,
    seed: u64,
    /// Each with its name, and where it came from.
    used: Vec<(String, Tensor, String)>,
}

struct Offered {
    name: String,
    array: Stored,
    file: String,
    /// The name is only the stem of a `.npy` file, or that of a file's only array.
    is_alone: bool,
}

type Seeder = fn(Dtype, &[u64], &mut fastrand::Rng) -> Tensor;

/// An array that an operation takes.
pub struct Wanted {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    /// Makes the array if no file has it. Without this, the array is optional.
    pub seeded: Option<Seeder>,
}

impl<N: Into<String>> From<(N, Dtype, Vec<u64>)> for Wanted {
    fn from((name, dtype, shape): (N, Dtype, Vec<u64>)) -> Wanted {
        Wanted { name: name.into(), dtype, shape, seeded: Some(arrays::seeded) }
    }
}

/// The parts of `[NAME=]FILE`.
pub fn name_and_path(argument: &Path) -> (Option<&str>, &Path) {
    match argument.to_str().and_then(|text| text.split_once('=')) {
        Some((name, path)) if !argument.exists() => (Some(name), Path::new(path)),
        _ => (None, argument),
    }
}

impl Inputs {
    pub fn open(arguments: &[PathBuf], seed: u64) -> Result<Inputs, Stop> {
        let mut offered: Vec<Offered> = Vec::new();
        for argument in arguments {
            let (named, path) = name_and_path(argument);
            let (file, arrays) = (Source(path), arrays::read(path).map_err(Stop::bad_input)?);
            let count = arrays.len();
            if named.is_some() && count != 1 {
                let cause = format!("{file} has {count} arrays, so it cannot be given one name");
                return Err(Stop::bad_input(cause));
            }
            for (own_name, array) in arrays {
                let name = named.unwrap_or(&own_name).to_lowercase();
                if offered.iter().any(|other| other.name == name) {
                    return Err(Stop::bad_input(format!("{file}: `{name}` is given twice")));
                }
                let is_alone = named.is_none() && count == 1 && arguments.len() == 1;
                offered.push(Offered { name, array, file: file.to_string(), is_alone });
            }
        }
        Ok(Inputs { offered, seed, used: Vec::new() })
    }

    /// The arrays in the order of `wanted`. An optional one that no file has is left out.
    pub fn take(
        &mut self,
        wanted: impl IntoIterator<Item: Into<Wanted>>,
    ) -> Result<Vec<Tensor>, Stop> {
        let wanted: Vec<Wanted> = wanted.into_iter().map(Into::into).collect();
        check_size(&wanted)?;
        if let ([only], [offered]) = (&wanted[..], &mut self.offered[..])
            && offered.is_alone
        {
            offered.name.clone_from(&only.name);
        }
        self.check_names(&wanted)?;
        // Each array has a generator of its own, so giving one does not change the others.
        let mut random = fastrand::Rng::with_seed(self.seed);
        wanted
            .into_iter()
            .filter_map(|wanted| self.take_one(wanted, random.fork()).transpose())
            .collect()
    }

    /// An array that nothing takes is taken for a slip, unless the files give every input anyway.
    fn check_names(&self, wanted: &[Wanted]) -> Result<(), Stop> {
        let names: Vec<&str> = wanted.iter().map(|wanted| &*wanted.name).collect();
        let is_offered = |wanted: &Wanted| self.offered.iter().any(|o| o.name == wanted.name);
        // A misspelt optional input would be dropped in silence, so a near miss is always a slip.
        let has_all = !wanted.is_empty()
            && wanted.iter().all(|wanted| wanted.seeded.is_none() || is_offered(wanted));
        let missing =
            || wanted.iter().filter(|wanted| !is_offered(wanted)).map(|wanted| &*wanted.name);
        let is_slip =
            |name: &str| !names.contains(&name) && (!has_all || closest(name, missing()).is_some());
        match self.offered.iter().find(|offered| is_slip(&offered.name)) {
            Some(Offered { name, file, .. }) => Err(Stop::bad_input(format!(
                "{file}: the operation takes no `{name}`; its inputs are [{}]{}",
                names.join(", "),
                did_you_mean(name, names.iter().copied())
            ))),
            None => Ok(()),
        }
    }

    fn take_one(
        &mut self,
        wanted: Wanted,
        mut random: fastrand::Rng,
    ) -> Result<Option<Tensor>, Stop> {
        let Wanted { name, dtype, shape, seeded } = wanted;
        let (tensor, origin) = match (self.offered.iter().position(|o| o.name == name), seeded) {
            (Some(index), _) => {
                let Offered { array, file, .. } = self.offered.remove(index);
                let unfit = |cause| Stop::bad_input(format!("{file}: `{name}`: {cause}"));
                (array.into_tensor(dtype, &shape).map_err(unfit)?, file)
            }
            (None, Some(seeded)) => {
                (seeded(dtype, &shape, &mut random), format!("seed {}", self.seed))
            }
            (None, None) => return Ok(None),
        };
        self.used.push((name, tensor.clone(), origin));
        Ok(Some(tensor))
    }

    /// An array that has been taken.
    pub fn get(&self, name: &str) -> Option<Tensor> {
        self.used.iter().find(|used| used.0 == name).map(|used| used.1.clone())
    }

    pub fn into_used(self) -> Vec<(String, Tensor, String)> {
        self.used
    }
}

fn check_size(wanted: &[Wanted]) -> Result<(), Stop> {
    let count = |wanted: &Wanted| {
        wanted.shape.iter().fold(1, |all: u64, &size| all.saturating_mul(size.max(1)))
    };
    let cause = match wanted.iter().map(count).fold(0, u64::saturating_add) {
        total if total > MAX_ELEMENTS => format!("over {MAX_ELEMENTS} elements"),
        total if !arrays::has_room_for(total) => {
            format!("{total} elements, in the memory that is left")
        }
        _ => return Ok(()),
    };
    Err(Stop::Report(Status::Unsupported, format!("unsupported: a run whose inputs have {cause}")))
}
