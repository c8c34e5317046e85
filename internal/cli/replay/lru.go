package replay

import (
	"container/list"
	"slices"
)

// LRU returns the server of an exact LRU cache of so many blocks, on one machine and with no overhead. A prompt's blocks count as
// used from the last to the first, so a block outlives those that follow it.
func LRU(capacity int64) Server {
	byUse, elements := list.New(), map[int64]*list.Element{}
	return func(prompt []int64) (hits int, _ error) {
		for hits < len(prompt) && elements[prompt[hits]] != nil {
			hits++
		}
		for _, id := range slices.Backward(prompt) {
			if element := elements[id]; element != nil {
				byUse.MoveToFront(element)
			} else {
				elements[id] = byUse.PushFront(id)
			}
		}
		for int64(byUse.Len()) > capacity {
			delete(elements, byUse.Remove(byUse.Back()).(int64))
		}
		return hits, nil
	}
}
