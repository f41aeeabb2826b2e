# Add the keys that your class takes: +sweep.batch_size=8,16
{}
