//! Whether a kernel's buffers fit VMEM, SMEM and the semaphores' memory.

use rustc_hash::{FxHashMap, FxHashSet};
use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Buffer, Function, Op, Operand, Parameter, Space, Window, vmem};

use super::access::Access;
use super::layout::{LANES, SUBLANES};
use super::live::Live;
use super::{Compiler, Refusal, Verdict, refuse};
use crate::mlir::Value;
use crate::tpu::types;

const SEMAPHORE_BYTES: u64 = 4;
/// How many of the stores before a load are searched for the load's value.
const STORES_REMEMBERED: usize = 256;

/// A row of the report's table.
#[derive(Clone)]
struct Entry {
    name: String,
    space: Space,
    /// Its element type and shape.
    ty: String,
    role: &'static str,
    bytes: u64,
    site: SiteId,
    /// How the compiler's own report describes a window.
    description: Option<String>,
}

fn total(entries: &[Entry]) -> u64 {
    entries.iter().fold(0, |sum, entry| sum.saturating_add(entry.bytes))
}

impl Compiler<'_, '_> {
    pub(super) fn capacity(&self, code: &[Live]) -> [(SiteId, Verdict); 3] {
        let needed = self.needed_buffers(code);
        [Space::Vmem, Space::Smem, Space::Semaphore].map(|space| {
            let mut entries = self.parameter_entries(&needed);
            entries.retain(|entry| entry.space == space);
            let mut depths = vec![0; entries.len()];
            for Live { op, depth, .. } in code {
                if self.limit(space) < total(&entries) {
                    break;
                }
                depths.truncate(depths.partition_point(|outer| outer <= depth));
                entries.truncate(depths.len());
                if let ("memref.alloca" | "tpu.sem_alloc", &[value]) = (op.name, &op.results[..])
                    && let Ok(buffer) = types::buffer(self.module, value, "", op.site)
                    && buffer.space == space
                    && (space == Space::Semaphore || needed.contains(&value))
                {
                    entries.push(self.scoped_entry(value, buffer, op.site));
                    depths.push(*depth);
                }
            }
            let site = entries.last().map_or(self.program.call_site, |entry| entry.site);
            (site, self.fit(space, &entries))
        })
    }

    fn limit(&self, space: Space) -> u64 {
        let chip = self.chip;
        match space {
            Space::Vmem => (self.program.vmem_limit_bytes.unwrap_or(chip.default_vmem_limit_bytes))
                .min(chip.vmem_bytes - chip.reserved_vmem_bytes),
            Space::Semaphore => chip.semaphores * SEMAPHORE_BYTES,
            _ => chip.smem_bytes - chip.reserved_smem_bytes,
        }
    }

    /// The buffers that the compiler keeps: those that a DMA uses, or that are really read.
    fn needed_buffers(&self, code: &[Live]) -> FxHashSet<Value> {
        let mut needed = FxHashSet::default();
        let mut stores = FxHashMap::<_, Vec<Access>>::default();
        let root = |reference: &Value| self.layouts.get(reference).map(|layout| layout.root);
        for Live { op, block, .. } in code {
            if op.name == "tpu.enqueue_dma" {
                needed.extend(op.operands.iter().filter_map(root));
            } else if let Some(access) = self.as_access(op)
                && let Some(root) = root(&access.reference)
            {
                let earlier = stores.entry((root, *block)).or_default();
                if access.is_store {
                    earlier.push(access);
                } else if earlier.len() <= STORES_REMEMBERED
                    && !earlier.iter().any(|store| self.may_forward(store, &access))
                {
                    needed.insert(root);
                }
            }
        }
        needed
    }

    /// Whether a load may take its value from the registers of an earlier store.
    fn may_forward(&self, store: &Access, load: &Access) -> bool {
        let [stored, loaded] = [store, load].map(|access| self.vector_shape(access.value));
        if loaded.is_empty() {
            return false;
        } else if store.reference != load.reference {
            return true;
        }
        let rows = SUBLANES * self.packing(load.value);
        let fills = |shape: &[u64]| !matches!(*shape, [.., m, n] if m < rows || n < LANES);
        let layout = self.layouts.get(&load.reference);
        let is_scattered = layout.is_some_and(|layout| layout.is_wide && layout.rows < rows);
        let fills_registers = fills(stored) && fills(loaded) && !is_scattered;
        let starts = store.starts.iter().zip(load.starts);
        let sizes = stored.iter().zip(loaded);
        fills_registers
            && starts.zip(sizes).all(|((&a, &b), (&stored, &loaded))| {
                match [a, b].map(|start| self.indices.of(start).constant()) {
                    [Some(a), Some(b)] => a < b + loaded as i64 && b < a + stored as i64,
                    [a, b] => a == b,
                }
            })
    }

    fn parameter_entries(&self, needed: &FxHashSet<Value>) -> Vec<Entry> {
        let parameters = self.parameters.iter().zip(&self.program.parameters).enumerate();
        let entry = |(number, (&value, parameter)): (usize, (&Value, &Parameter))| match parameter {
            Parameter::Block { operand, window, index_map, .. } => {
                let operand = match operand {
                    Operand::Input(_) => {
                        format!("input window allocation for operator input {number}")
                    }
                    Operand::Output(at) => {
                        format!("output window allocation for operator output {at}")
                    }
                };
                Some(self.window_entry(value, window, index_map.as_ref(), &operand))
            }
            Parameter::Scalars { buffer, .. } => Some(self.entry(value, buffer, "prefetched")),
            Parameter::Scratch(buffer) => {
                Some(self.entry(value, buffer, "scratch")).filter(|entry| {
                    // VMEM that is never read is dropped, but only after it has been given a place.
                    entry.space != Space::Vmem
                        || needed.contains(&value)
                        || entry.bytes > self.chip.vmem_bytes
                })
            }
            _ => None,
        };
        parameters.filter_map(entry).collect()
    }

    fn entry(&self, value: Value, buffer: &Buffer, role: &'static str) -> Entry {
        let (ty, bytes) = match buffer.space {
            Space::Semaphore => {
                let bytes =
                    buffer.bytes() / u64::from(Buffer::SEMAPHORE_BITS / 8) * SEMAPHORE_BYTES;
                (format!("semaphore{:?}", buffer.shape), bytes)
            }
            _ => (
                self.typed(value, &buffer.shape),
                vmem::scratch_bytes(&buffer.shape, buffer.element_bits),
            ),
        };
        let (name, site) = (buffer.name.clone(), self.program.call_site);
        Entry { name, space: buffer.space, ty, role, bytes, site, description: None }
    }

    fn scoped_entry(&self, value: Value, mut buffer: Buffer, site: SiteId) -> Entry {
        self.buffer_name(value).unwrap_or("a scoped buffer").clone_into(&mut buffer.name);
        let mut entry = Entry { site, ..self.entry(value, &buffer, "scoped") };
        // Such a buffer has tiles of one row.
        if let ([rows @ .., ..=LANES], 32) = (&buffer.shape[..], buffer.element_bits) {
            entry.bytes = rows.iter().fold(LANES * 4, |bytes, &size| bytes.saturating_mul(size));
        }
        entry
    }

    fn window_entry(
        &self,
        value: Value,
        window: &Window,
        map: Option<&Function>,
        operand: &str,
    ) -> Entry {
        let Window { block, array_shape, .. } = window;
        let moves = map.into_iter().flat_map(|map| &map.code).any(|instruction| {
            matches!(instruction.op, Op::GridIndex { axis, .. }
                if self.program.grid.get(axis).is_some_and(|axis| axis.size != Some(1)))
        });
        let sizes = block.shape.iter().copied();
        let is_double =
            window.double_buffered && moves && !vmem::covers(array_shape, sizes.clone());
        let (role, buffers, levels) = match is_double {
            true => ("window, two buffers", 2, "has 2 buffering levels"),
            false => ("window, one buffer", 1, "is single buffered."),
        };
        let entry = self.entry(value, block, role);
        let description = format!(
            "{operand}. The window shape is {}, while the full shape is {}. This allocation {levels}",
            entry.ty,
            self.typed(value, array_shape),
        );
        let bytes = match block.space {
            Space::Vmem => vmem::window_bytes(array_shape, sizes, block.element_bits, buffers),
            _ => entry.bytes.saturating_mul(buffers),
        };
        Entry { bytes, description: Some(description), ..entry }
    }

    fn typed(&self, value: Value, shape: &[u64]) -> String {
        format!("{}{shape:?}", self.element(value)).replace(' ', "")
    }

    fn fit(&self, space: Space, entries: &[Entry]) -> Verdict {
        let (needed, limit) = (total(entries), self.limit(space));
        let largest = entries.iter().max_by_key(|entry| entry.bytes);
        let Some(largest) = largest.filter(|_| needed > limit) else { return Ok(()) };
        let most = self.chip.vmem_bytes - self.chip.reserved_vmem_bytes;
        let (help, called) = match space {
            Space::Vmem if needed <= most => {
                let raise = format!("`pltpu.CompilerParams(vmem_limit_bytes={needed})`");
                (format!("use smaller blocks, or pass {raise} or more"), "vmem")
            }
            Space::Vmem => {
                (format!("use smaller blocks or less scratch: a core has {most} bytes"), "vmem")
            }
            Space::Semaphore => ("use fewer semaphores: copies can share one".to_owned(), "sflag"),
            _ => (
                "flatten arrays whose last size is small, or copy in a part at a time".to_owned(),
                "smem",
            ),
        };
        let message =
            format!("the kernel needs {needed} bytes of {space}, but its limit is {limit}");
        let mut refusal = Refusal::new(message, help);
        (refusal.is_over_capacity, refusal.buffer) = (true, Some(largest.name.clone()));
        refusal.notes = table(entries);
        refusal = refusal.worded(&format!("Ran out of memory in memory space {called}"));
        if space == Space::Vmem && needed > most {
            let descriptions = entries.iter().filter_map(|entry| entry.description.as_deref());
            refusal = descriptions.fold(refusal, Refusal::worded);
        }
        refuse(refusal)
    }
}

/// The buffers, largest first, in aligned columns.
fn table(entries: &[Entry]) -> Vec<String> {
    let mut entries: Vec<_> = entries.iter().collect();
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.bytes));
    let cells = |entry: &&Entry| {
        [entry.name.clone(), entry.ty.clone(), entry.bytes.to_string(), entry.role.to_owned()]
    };
    let heading = ["buffer", "shape", "padded bytes", "kind"].map(str::to_owned);
    let rows: Vec<_> = std::iter::once(heading).chain(entries.iter().map(cells)).collect();
    let [a, b, c] = [0, 1, 2].map(|at| rows.iter().map(|row| row[at].len()).max().unwrap_or(0));
    let line =
        |[name, ty, bytes, role]: &[String; 4]| format!("{name:a$}  {ty:b$}  {bytes:>c$}  {role}");
    rows.iter().map(line).collect()
}
