//! Which config each case has: a drawn one, a point of a space, or one from a file.

use std::path::Path;

use tilesim_conformance::fuzz::{Drawer, Scope, case_random, targets_of};
use tilesim_ops::read::Space;

use super::super::check::locate;
use super::super::source::Source;
use super::{Arguments, Stop};
use crate::Target;
use crate::config::{Config, Operation};

const DEFAULT_CASES: u64 = 10_000;
/// How often a narrowed case is drawn again while its check refuses it.
const REDRAWS: usize = 32;
/// The most configs that `--list` checks, which takes some minutes.
const MAX_LISTED: u64 = 100_000_000;

#[derive(Clone, Debug)]
pub struct Cases {
    pub scope: Scope,
    origin: Origin,
    target: Option<Target>,
    seed: u64,
    shard: (u64, u64),
    /// In all shards.
    count: u64,
    file: String,
}

#[derive(Clone, Debug)]
enum Origin {
    Drawn,
    /// The space leaves required fields open, so all that it does not name are drawn.
    Narrowed(Space, String),
    Product(Space),
    Listed(Vec<Config>),
}

impl Cases {
    pub fn new(arguments: &Arguments) -> Result<Cases, Stop> {
        let Arguments { target, seed, shard, .. } = *arguments;
        let mut wanted: Vec<String> =
            arguments.operations.iter().map(|it| it.to_lowercase()).collect();
        let path = arguments.space.as_ref().or(arguments.replay.as_ref());
        let origin = match path {
            Some(path) if arguments.replay.is_some() => listed(path, target)?,
            Some(path) => space(path, &mut wanted, target)?,
            None => Origin::Drawn,
        };
        if let Origin::Listed(configs) = &origin {
            wanted = configs.iter().map(|config| config.operation.name().to_owned()).collect();
        }
        let size = match &origin {
            Origin::Product(space) => space.size(),
            Origin::Listed(configs) => configs.len() as u64,
            _ => u64::MAX,
        };
        let is_open = arguments.seconds.is_some() || arguments.replay.is_some();
        let count = arguments.cases.unwrap_or(if is_open { 1 << 62 } else { DEFAULT_CASES });
        let cases = Cases {
            scope: scope(&wanted, arguments, matches!(origin, Origin::Drawn))?,
            file: path.map_or_else(String::new, |path| Source(path).to_string()),
            count: count.min(size),
            origin,
            target,
            seed,
            shard,
        };
        cases.read_every_choice()?;
        Ok(cases)
    }

    /// So that a misspelt field or value is an error before the run.
    fn read_every_choice(&self) -> Result<(), Stop> {
        let (space, rest) = match &self.origin {
            Origin::Product(space) => (space, None),
            Origin::Narrowed(space, _) => {
                (space, Some(Drawer::new(&self.scope).draw(&mut case_random(0, 0))))
            }
            _ => return Ok(()),
        };
        space.samples().try_for_each(|number| self.point(space, number, rest.as_ref()).map(drop))
    }

    fn point(&self, space: &Space, number: u64, rest: Option<&Config>) -> Result<Config, Stop> {
        let point = space.point(number, rest, self.target);
        point.map_err(|error| Stop::bad_input(locate(&error, Source(Path::new(&self.file)))))
    }

    /// How many this shard has.
    pub fn positions(&self) -> u64 {
        self.count.saturating_sub(self.shard.0).div_ceil(self.shard.1)
    }

    pub fn number(&self, position: u64) -> u64 {
        self.shard.0 + position * self.shard.1
    }

    pub fn config(&self, drawer: &Drawer, position: u64) -> Config {
        let number = self.number(position);
        let random = &mut case_random(self.seed, number);
        match &self.origin {
            Origin::Drawn => drawer.draw(random),
            Origin::Listed(configs) => configs[number as usize].clone(),
            Origin::Product(space) => {
                let point =
                    if self.count == space.size() { number } else { random.u64(..space.size()) };
                // Each choice has been read, so only a clash of two could fail.
                self.point(space, point, None).unwrap_or_else(|_| drawer.draw(random))
            }
            Origin::Narrowed(space, _) => {
                let mut tries = 0..if random.u8(..4) == 0 { 0 } else { REDRAWS };
                loop {
                    let drawn = drawer.draw(random);
                    let point = self.point(space, random.u64(..space.size()), Some(&drawn));
                    let config = point.unwrap_or(drawn);
                    if config.check().is_ok() || tries.next().is_none() {
                        return config;
                    }
                }
            }
        }
    }

    /// Whether a failure may be made smaller.
    pub fn are_given(&self) -> bool {
        matches!(self.origin, Origin::Listed(_))
    }

    /// This shard's points of the space, in order.
    pub fn points(&self) -> Result<impl Iterator<Item = Result<Config, Stop>>, Stop> {
        let (first, step) = self.shard;
        let cause = match &self.origin {
            Origin::Product(space) if space.size() / step <= MAX_LISTED => {
                let numbers = (first..space.size()).step_by(step as usize);
                return Ok(numbers.map(move |number| self.point(space, number, None)));
            }
            Origin::Narrowed(_, cause) => format!("{cause}, which --list needs"),
            _ => format!("{}: the space has over {MAX_LISTED} configs; use --shard", self.file),
        };
        Err(Stop::bad_input(cause))
    }
}

fn listed(path: &Path, target: Option<Target>) -> Result<Origin, Stop> {
    let file = Source(path).configs().map_err(Stop::bad_input)?;
    let configs = file.records(target).map(|record| record.map(|record| record.config));
    let configs = configs.collect::<Result<_, _>>();
    configs.map(Origin::Listed).map_err(|error| Stop::bad_input(locate(&error, Source(path))))
}

fn space(path: &Path, wanted: &mut Vec<String>, target: Option<Target>) -> Result<Origin, Stop> {
    let source = Source(path);
    let space = source.configs().map_err(Stop::bad_input)?.space();
    let mut space = space.map_err(|error| Stop::bad_input(locate(&error, source)))?;
    wanted.extend(space.text("op"));
    wanted.dedup();
    let [op] = &wanted[..] else {
        return Err(Stop::bad_input(format!(
            "{source}: a space needs exactly one operation; set `op` in the file, or pass --op"
        )));
    };
    let targets: Vec<&str> =
        target.map_or(targets_of(op), |it| vec![it]).iter().map(|it| it.name).collect();
    space.default_to("op", &[op]);
    space.default_to("target", if targets.is_empty() { &["h100"] } else { &targets });
    match space.point(0, None, target) {
        Ok(_) => Ok(Origin::Product(space)),
        Err(error) if error.cause.contains("missing field") => {
            Ok(Origin::Narrowed(space, locate(&error, source)))
        }
        Err(error) => Err(Stop::bad_input(locate(&error, source))),
    }
}

fn scope(wanted: &[String], arguments: &Arguments, is_drawn: bool) -> Result<Scope, Stop> {
    let mut operations = Vec::new();
    for &op in
        Operation::NAMES.iter().filter(|op| wanted.is_empty() || wanted.iter().any(|it| it == *op))
    {
        let mut targets = targets_of(op);
        let lack = match arguments.target.filter(|_| is_drawn) {
            _ if arguments.differential && op == "tpu_pipeline" => {
                Some("only the TPU compiler checks a `tpu_pipeline`, not JAX".to_owned())
            }
            _ if arguments.differential && op == "tensor_copy" => {
                Some("only the driver and the chip check a `tensor_copy`, not JAX".to_owned())
            }
            Some(target) => {
                targets.retain(|&other| other == target);
                targets.is_empty().then(|| format!("{target} has no `{op}`"))
            }
            None => None,
        };
        match lack {
            Some(cause) if !wanted.is_empty() => return Err(Stop::bad_input(cause)),
            Some(_) => {}
            None => operations.push((op, targets)),
        }
    }
    Ok(Scope { operations, is_moderate: arguments.differential })
}
