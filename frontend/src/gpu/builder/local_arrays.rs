//! Numbers the arrays on a thread's stack, whose addresses then carry their bounds.

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::LocalArray;
use tilesim_isa::gpu::address::local_address;

#[derive(Default)]
pub struct LocalArrays {
    list: Vec<LocalArray>,
    /// A function that is inlined again finds its arrays here.
    addresses: FxHashMap<LocalArray, u32>,
}

impl LocalArrays {
    /// Once the numbers run out, an array has the bounds of the whole stack.
    pub fn address_of(&mut self, array: LocalArray) -> u32 {
        if let Some(&address) = self.addresses.get(&array) {
            return address;
        }
        let Some(address) = local_address(self.list.len(), array.start) else { return array.start };
        self.list.push(array.clone());
        self.addresses.insert(array, address);
        address
    }

    pub fn into_list(self) -> Vec<LocalArray> {
        self.list
    }
}
