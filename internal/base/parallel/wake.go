package parallel

// Wake signals the goroutine that receives from c, and never blocks. With a buffer of one, a signal
// is kept until that goroutine looks, and several that come meanwhile count as one.
func Wake(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
