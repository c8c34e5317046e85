package parallel

// Wake signals the goroutine that receives from c, and never blocks. If c has a buffer of one, a signal is kept until
// that goroutine next receives, and several signals that arrive in the meantime count as one.
func Wake(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
